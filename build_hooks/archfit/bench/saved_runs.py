"""Saves runs as CSV, and reads them back even after a spreadsheet has rewritten the file."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from archfit.bench.suite import Result, normalize_name
from archfit.support.errors import ArchfitError, unknown
from archfit.support.files import MAX_STORED_BYTES, digest_of, read_text, replace_stored_file

FORMAT = 1
_KEY = ("suite", "mode", "case", "function")
_NUMBERS = ("microseconds", "throughput", "peak_mb")
_COLUMNS = ("format", "label", "device", "environment", *_KEY, *_NUMBERS, "skipped")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # the separator in 1,234 may be either kind


def _slug(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", text).strip("-.")


def folder_of(directory: Path, machine: Sequence[str]) -> Path:
    return directory / _slug(" ".join(machine))


def _plain_path(directory: Path, machine: Sequence[str], label: str) -> Path:
    if not _slug(label) or "," in label:
        raise ArchfitError(
            f"the label {label!r} has no letter or digit, or has a comma", "choose another"
        )
    return folder_of(directory, machine) / f"{_slug(label)}.csv"


def path_of(directory: Path, machine: Sequence[str], label: str) -> Path:
    """Returns the file for a label.

    Labels such as `tile<64` and `tile>64` give the same file name, so the later one gets a suffix.
    """
    plain = _plain_path(directory, machine, label)
    suffixed = plain.with_stem(f"{plain.stem}-{digest_of(label)[:8]}")
    saved = (
        {normalize_name(row.get("label", "")) for _, row in _rows(plain)}
        if plain.exists()
        else set()
    )
    # A copied or renamed file holds a label that gives another name, which is no collision.
    is_taken = any(_slug(other) == plain.stem and other != normalize_name(label) for other in saved)
    return suffixed if is_taken or suffixed.exists() else plain


def find(directory: Path, machine: Sequence[str], name: str) -> Path:
    """Returns a saved run's file, given its path or a label of this device and environment."""
    if name.lower().endswith(".csv") and Path(name).is_file():
        return Path(name)
    if (path := path_of(directory, machine, name)).is_file():
        return path
    if (plain := _plain_path(directory, machine, name)).stem == name and plain.is_file():
        return plain
    raise unknown("saved run", name, (p.stem for p in path.parent.glob("*.csv")), str(path.parent))


def _as_text(value: str) -> str:
    """Adds an apostrophe where a spreadsheet could read the text as a formula, number or date."""
    return value if value[:1].isalpha() or not value else "'" + value


def save(path: Path, label: str, machine: Sequence[str], results: Iterable[Result]) -> None:
    """Writes the results to the CSV, and keeps the rows that this run did not measure again."""
    rows = {result.key: result for result in (*(load(path) if path.exists() else ()), *results)}
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for result in rows.values():
        numbers = (
            "" if (n := getattr(result, name)) is None else f"{n:.4{'f' if n >= 0.01 else 'e'}}"
            for name in _NUMBERS
        )
        texts = map(_as_text, (*machine, *result.key))
        writer.writerow((FORMAT, "'" + label, *texts, *numbers, _as_text(result.skipped)))
    replace_stored_file(path, buffer.getvalue())


def _column(heading: str) -> str:
    """Returns the column that a heading means: `Peak MB` and `peak-mb` both give peak_mb."""
    letters = re.sub(r"[\W_]", "", heading).lower()
    return next((name for name in _COLUMNS if name.replace("_", "") == letters), heading.strip())


def _check_header(path: Path, header: Sequence[str]) -> None:
    lacking = [name for name in _COLUMNS if name not in header]
    others = [name for name in header if name and name not in _COLUMNS]
    if lacking and others:
        raise ArchfitError(
            f"{path} has no column {lacking[0]}, and an unknown one, {others[0]!r}",
            f"use the headings that --label writes: {', '.join(_COLUMNS)}",
        )
    if twice := [name for name in _COLUMNS if header.count(name) > 1]:
        raise ArchfitError(f"{path} has two columns named {twice[0]}", "rename or remove one")


def _rows(path: Path) -> list[tuple[int, dict[str, str]]]:
    """Returns each data row with its line number, after finding the header and the delimiter."""
    lines = io.StringIO(read_text(path, "cp1252", MAX_STORED_BYTES), newline="").readlines()
    try:
        for start, line in enumerate(lines):  # a title or a "sep=" line may come first
            for delimiter in ",;\t|":
                header = list(map(_column, next(csv.reader([line], delimiter=delimiter), [])))
                if not {*_KEY, "microseconds"} <= set(header):
                    continue
                _check_header(path, header)
                reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
                cleaned = ([cell.strip().removeprefix("'") for cell in row] for row in reader)
                return [
                    (start + 1 + reader.line_num, dict(zip(header, row, strict=False)))
                    for row in cleaned
                    if any(row)
                ]
    except csv.Error as error:
        raise ArchfitError(
            f"{path} is not a CSV file: {error}", "name one that --label wrote"
        ) from error
    raise ArchfitError(
        f"{path} has no header with the columns {', '.join(_KEY)} and microseconds",
        "name a CSV that --label wrote",
    )


def _decimal_mark(cells: Iterable[str]) -> str | None:
    """Returns the decimal mark of the unambiguous numbers, or None if they show none or both."""
    marks = set()
    for cell in cells:
        separators = re.findall(r"[.,]", cell)
        if separators and not _AMBIGUOUS.fullmatch(cell) and separators.count(separators[-1]) == 1:
            marks.add(separators[-1])
    return marks.pop() if len(marks) == 1 else None


def _number(cell: str, mark: str | None, where: str) -> float | None:
    if not cell:
        return None
    mark = _decimal_mark([cell]) or mark
    if mark is None and re.search(r"[.,]", cell):
        raise ArchfitError(
            f"{where}: {cell!r} could have a decimal mark or a thousands separator",
            "save the numbers without thousands separators, and with two or four decimals",
        )
    grouping = r"[\s'’,]" if mark == "." else r"[\s'’.]"  # noqa: RUF001
    try:
        value = float(re.sub(grouping, "", cell).replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ArchfitError(
            f"{where}: {cell!r} is not a measurement", "correct it, or save the run again"
        )
    return value


def load(path: Path) -> list[Result]:
    rows = _rows(path)
    mark = _decimal_mark(row.get(name, "") for _, row in rows for name in _NUMBERS)
    results = []
    for line, row in rows:
        where = f"{path}, line {line}"
        if not (row.get("function") and (row.get("microseconds") or row.get("skipped"))):
            raise ArchfitError(f"{where} has no function, or no time", "correct or remove that row")
        if (_number(row.get("format", ""), mark, where) or FORMAT) > FORMAT:
            raise ArchfitError(f"{where} has format {row['format']}", "upgrade archfit")
        suite, mode, case, function = (row.get(name, "") for name in _KEY)
        time, throughput, peak = (_number(row.get(name, ""), mark, where) for name in _NUMBERS)
        results.append(
            Result(suite, mode, case, function, time, throughput, peak, row.get("skipped", ""))
        )
    return results
