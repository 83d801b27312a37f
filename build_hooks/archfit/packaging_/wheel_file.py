"""Takes the time of the build and the builder's umask out of a wheel."""

import io
import stat
import zipfile
from pathlib import Path

from archfit.support.files import write_atomically

_EARLIEST_ZIP_TIME = (1980, 1, 1, 0, 0, 0)


def normalize_wheel(path: Path) -> None:
    buffer = io.BytesIO()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(buffer, "w") as new:
        for member in old.infolist():
            info = zipfile.ZipInfo(member.filename, _EARLIEST_ZIP_TIME)
            executable = member.external_attr >> 16 & stat.S_IXUSR
            info.external_attr = (stat.S_IFREG | (0o755 if executable else 0o644)) << 16
            new.writestr(info, old.read(member), zipfile.ZIP_DEFLATED)
    write_atomically(path, buffer.getvalue())
