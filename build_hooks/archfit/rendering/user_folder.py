"""Writes rendered files into a folder without overwriting the user's own files there."""

from collections.abc import Mapping
from pathlib import Path

from archfit.support.errors import ArchfitError
from archfit.support.files import read_text, write_if_changed

_MANIFEST = ".archfit-rendered"


def write_rendered(folder: Path, texts: Mapping[str, str]) -> list[Path]:
    manifest = folder / _MANIFEST
    ours = read_text(manifest).splitlines() if manifest.exists() else []
    for name, text in texts.items():
        path = folder / name
        if name not in ours and path.exists() and read_text(path, "latin-1") != text:
            raise ArchfitError(
                f"{path} was not rendered by archfit, so archfit will not overwrite it",
                "render into an empty folder, or remove that file",
            )
    write_if_changed(manifest, "".join(f"{name}\n" for name in sorted({*ours, *texts})))
    for name, text in texts.items():
        write_if_changed(folder / name, text)
    return [folder / name for name in texts]
