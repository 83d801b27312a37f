"""Writes rendered files into a folder that may hold the user's own."""

from collections.abc import Mapping
from pathlib import Path

from archfit.rendering.renderer import DEVICE_CONFIG
from archfit.support.errors import ArchfitError
from archfit.support.files import read_text, write_if_changed

_LISTING = ".archfit-rendered"


def _rendered_before(folder: Path, texts: Mapping[str, str]) -> set[str]:
    listing, header = folder / _LISTING, folder / DEVICE_CONFIG
    if listing.exists():
        return set(read_text(listing).splitlines())
    # Release 0.1 wrote no listing.
    return set(texts) if header.is_file() and b"by archfit" in header.read_bytes() else set()


def write_rendered(folder: Path, texts: Mapping[str, str]) -> list[Path]:
    ours = _rendered_before(folder, texts)
    for name, text in texts.items():
        path = folder / name
        if name not in ours and path.exists() and read_text(path, "latin-1") != text:
            raise ArchfitError(
                f"{path} was not rendered by archfit, so archfit will not overwrite it",
                "render into an empty folder, or remove that file",
            )
    write_if_changed(folder / _LISTING, "".join(f"{name}\n" for name in sorted({*ours, *texts})))
    for name, text in texts.items():
        write_if_changed(folder / name, text)
    return [folder / name for name in texts]
