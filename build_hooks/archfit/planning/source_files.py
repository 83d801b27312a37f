"""The files that an sdist needs for archfit to build from it."""

from pathlib import Path

from archfit.config.project import Project
from archfit.planning.fingerprint import DEVICE_CONFIG_TEMPLATE, home_of, included_files


def tuning_modules(project: Project, name: str) -> list[Path]:
    """The Python files of the packages or modules that a tunable's functions lie in."""
    paths = project.config.tunables[name].import_paths
    tops = {path.partition(":")[0].partition(".")[0] for path in paths}
    patterns = (pattern for top in tops for pattern in (f"{top}.py", f"{top}/**/*.py"))
    return sorted(file for pattern in patterns for file in project.root.glob(pattern))


def source_files(project: Project) -> list[str]:
    files = set(project.tunable_files)
    for extension in project.config.extensions:
        starts = [DEVICE_CONFIG_TEMPLATE, *(source.path for source in extension.sources)]
        files |= included_files(project, extension, starts)
    for name in project.config.tunables:
        extension, source = home_of(project, name)
        files |= {
            *included_files(project, extension, [source.path]),
            *tuning_modules(project, name),
        }
    return sorted(str(f.relative_to(project.root)) for f in files if f.is_relative_to(project.root))
