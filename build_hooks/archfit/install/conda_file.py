"""`-r environment.yml`: turns its `pip:` list into a requirements file for pip to read."""

from typing import Any

from archfit.support.console import say
from archfit.support.errors import ArchfitError, missing_extra

_FORM = "write it as conda does: a dependencies: list, with a pip: list among its entries"


def _entries(node: Any, path: str) -> list[Any]:
    """Returns the items of a YAML list. A key with no value counts as an empty list."""
    if node.id == "sequence" or node.tag.endswith(":null"):
        return list(node.value) if node.id == "sequence" else []
    raise ArchfitError(f"line {node.start_mark.line + 1} of {path} should begin a list", _FORM)


def _keys(node: Any) -> dict[str, Any]:
    is_mapping = node is not None and node.id == "mapping"
    return {str(key.value): value for key, value in node.value} if is_mapping else {}


def _parse(path: str, text: str) -> Any:
    """Parses YAML into nodes, which keep each entry's exact text and line number."""
    try:
        import yaml
    except ImportError as error:
        raise missing_extra(f"reading {path}", "pyyaml", "cli") from error
    try:
        return yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ArchfitError(f"{path} is not valid YAML: {error}", "correct that line") from error


def pip_lines_of(path: str, text: str) -> str:
    """Returns the `pip:` list of a conda environment file, as the text of a requirements file.

    Each entry keeps its line number, so that pip's messages point to the right place.
    """
    top = _keys(_parse(path, text))
    if "dependencies" not in top:
        raise ArchfitError(f"{path} is no conda environment file: it has no dependencies", _FORM)
    for_conda, for_pip = [], []
    for entry in _entries(top["dependencies"], path):
        if list(_keys(entry)) == ["pip"]:
            for_pip += _entries(_keys(entry)["pip"], path)
        else:
            for_conda.append(entry)
    for entry in (entry for entry in (*for_conda, *for_pip) if entry.id != "scalar"):
        raise ArchfitError(f"line {entry.start_mark.line + 1} of {path} is no requirement", _FORM)
    left = [entry.value for entry in for_conda]
    left += (f"the variable {name}" for name in _keys(top.get("variables")))
    if left:
        say(f"{path}: left to conda: {', '.join(left)}")
    if not for_pip:
        say(f"warning: {path} has no pip: list, so nothing is installed from it")
    lines: list[str] = []
    for entry in for_pip:
        lines += [""] * (entry.start_mark.line - len(lines))
        lines += entry.value.splitlines()
    return "\n".join(lines)
