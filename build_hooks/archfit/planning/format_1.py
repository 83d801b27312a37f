"""Computes the hash of a tunable's sources that format-1 locks hold. It must never change."""

from collections.abc import Mapping
from typing import Any

from archfit.config.project import Project
from archfit.planning.source_files import included_files, tunable_source
from archfit.support.files import digest_of, digest_source


def source_hash(project: Project, name: str, options: Mapping[str, Any]) -> str:
    extension, source = tunable_source(project, name)
    files = included_files(project, extension, [source.path])
    flags = extension.nvcc_flags if project.config.tunables[name].on_gpu else extension.cxx_flags
    reads_options = any(f.suffix == ".j2" and b"options" in f.read_bytes() for f in files)
    contents = sorted(map(digest_source, files))
    extras = (reads_options and options, extension.cuda_macros, extension.openmp and "openmp")
    return digest_of(contents, flags, extension.define_macros, *filter(None, extras))[:32]
