"""The `archfit` command."""

import signal
import sys
from collections.abc import Sequence
from typing import Any

from archfit.cli.parser import make_parser
from archfit.config.flags import parse
from archfit.config.settings import FIELDS
from archfit.support.console import say
from archfit.support.errors import ArchfitError, reporting_errors, unknown


def _project_options(words: list[str]) -> dict[str, Any]:
    """Parses the arguments that argparse left over as a project's `--KEY VALUE` options."""
    options, remaining = {}, iter(words)
    for word in remaining:
        key, has_value, attached = word.removeprefix("--").partition("=")
        value = attached if has_value else next(remaining, None)
        if not word.startswith("--") or value is None:
            raise ArchfitError(f"cannot use the argument {word!r}", "write settings as --KEY VALUE")
        options[key] = value
    return options


def main(argv: Sequence[str] | None = None) -> int:
    # argparse would take the value in `-C --build-option=x` for a flag of its own.
    flags = parse(sys.argv[1:] if argv is None else argv, "-C|--config-settings?")
    words = [f"--config-settings={f.value}" if f.name else f.words[0] for f in flags]
    args, rest = make_parser().parse_known_args(words)
    # Treat a job scheduler's SIGTERM as Ctrl-C, so that the cleanup code stops workers and
    # compilers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with reporting_errors():
            given = {key: value for key in FIELDS if (value := getattr(args, key))}
            if "project" in args:
                given |= _project_options(rest)
            elif "for_pip" in args:
                args.for_pip = rest
            elif rest:
                raise unknown("argument", rest[0], args.flags)
            return args.command(args, given) or 0
    except KeyboardInterrupt:
        say("interrupted; the same command resumes from the cache")
        return 130
