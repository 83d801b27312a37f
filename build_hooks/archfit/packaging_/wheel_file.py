"""Takes the time of the build and the builder's umask out of a wheel."""

import base64
import hashlib
import io
import stat
import zipfile
from collections.abc import Mapping
from pathlib import Path

from archfit.support.files import write_atomically

_EARLIEST_ZIP_TIME = (1980, 1, 1, 0, 0, 0)


def _write(wheel: zipfile.ZipFile, name: str, data: bytes, executable: bool = False) -> None:
    info = zipfile.ZipInfo(name, _EARLIEST_ZIP_TIME)
    info.external_attr = (stat.S_IFREG | (0o755 if executable else 0o644)) << 16
    wheel.writestr(info, data, zipfile.ZIP_DEFLATED)


def _record_line(name: str, data: bytes) -> bytes:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(data)}\n".encode()


def normalize_wheel(path: Path, for_dist_info: Mapping[str, bytes] | None = None) -> None:
    """`for_dist_info` holds files to add to that folder."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(buffer, "w") as new:
        for member in old.infolist():
            data, (folder, _, rest) = old.read(member), member.filename.partition("/")
            if folder.endswith(".dist-info") and rest == "RECORD":
                for name, added in (for_dist_info or {}).items():
                    _write(new, f"{folder}/{name}", added)
                    data = _record_line(f"{folder}/{name}", added) + data
            _write(new, member.filename, data, bool(member.external_attr >> 16 & stat.S_IXUSR))
    write_atomically(path, buffer.getvalue())
