"""Makes a wheel reproducible, by removing the build's timestamps and umask from it."""

import base64
import hashlib
import os
import shutil
import stat
import zipfile
from collections.abc import Mapping
from pathlib import Path

from archfit.support.files import PARTIAL_SUFFIX

_EARLIEST_ZIP_TIME = (1980, 1, 1, 0, 0, 0)


def _info(name: str, compresses: bool, executable: bool = False) -> zipfile.ZipInfo:
    info = zipfile.ZipInfo(name, _EARLIEST_ZIP_TIME)
    info.external_attr = (stat.S_IFREG | (0o755 if executable else 0o644)) << 16
    info.compress_type = zipfile.ZIP_DEFLATED if compresses else zipfile.ZIP_STORED
    return info


def record_line(name: str, data: bytes) -> bytes:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(data)}\n".encode()


def normalize_wheel(
    path: Path, for_dist_info: Mapping[str, bytes] | None = None, compresses: bool = True
) -> None:
    """Rewrites a wheel with fixed times and modes, adding `for_dist_info` to its .dist-info."""
    partial = path.with_suffix(PARTIAL_SUFFIX)
    try:
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(partial, "w") as new:
            for member in old.infolist():
                folder, _, rest = member.filename.partition("/")
                is_record, lines = folder.endswith(".dist-info") and rest == "RECORD", b""
                for name, added in (for_dist_info or {}).items() if is_record else ():
                    new.writestr(_info(f"{folder}/{name}", compresses), added)
                    lines += record_line(f"{folder}/{name}", added)
                is_executable = bool(member.external_attr >> 16 & stat.S_IXUSR)
                info = _info(member.filename, compresses, is_executable)
                info.file_size = member.file_size  # tells zipfile whether it needs 64-bit sizes
                with old.open(member) as source, new.open(info, "w") as copy:
                    copy.write(lines)
                    shutil.copyfileobj(source, copy)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
