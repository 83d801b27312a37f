"""The command line that `main(suites)` gives a benchmark script."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path

from archfit.bench import saved_runs
from archfit.bench.comparison import SavedRuns, compare, regressions, removed_results
from archfit.bench.measure import Mode, gradients_for, machine, measure_case
from archfit.bench.suite import Result, Setup, Suite
from archfit.support.console import progress, say, show_table
from archfit.support.errors import ArchfitError, reporting_errors, unknown


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Times functions beside their baselines.")
    add = parser.add_argument
    add("--suite", type=_names, default=[], metavar="A,B", help="run only these suites")
    add(
        "--fn",
        type=_names,
        default=[],
        metavar="A,B",
        help="run only these functions, and the baselines",
    )
    add("--omit-baselines", action="store_true", help="run no baseline that --fn does not name")
    add("--backward", action="store_true", help="time the forward and backward passes")
    add("--graph", action="store_true", help="replay from CUDA graphs")
    add("--repeats", type=int, default=31, metavar="N", help="samples for each median (31)")
    add("--markdown", action="store_true", help="print Markdown tables")
    add("--plot", type=Path, metavar="FILE", help="draw speed-up and memory")
    add("--quiet", action="store_true", help="print no progress and no tables")
    add("--label", help="save this run as a CSV for this GPU and environment")
    add(
        "--compare",
        type=_names,
        default=[],
        metavar="A,B",
        help="show these labels or CSV files too",
    )
    add("--results-dir", type=Path, default=Path("benchmark-results"), metavar="DIR")
    add("--fail-if-regression", action="store_true", help="exit 1 if slower than --compare")
    add("--atol", type=float, default=1.0, metavar="US", help="slowdown to tolerate, in us (1)")
    add(
        "--rtol",
        type=float,
        default=0.05,
        metavar="SHARE",
        help="relative slowdown to tolerate on top of --atol (0.05)",
    )
    return parser


def _functions(suite: Suite, args: argparse.Namespace) -> dict[str, Setup]:
    """Returns the suite's functions and baselines that the options select."""
    everything = {**suite.functions, **suite.baselines}
    chosen = [name for name in everything if name in (args.fn or suite.functions)]
    if chosen and not args.omit_baselines and set(args.fn).isdisjoint(suite.baselines):
        chosen += suite.baselines
    return {name: everything[name] for name in chosen}


def _check(kind: str, names: Iterable[str], valid: Sequence[str]) -> None:
    for name in names:
        if name not in valid:
            raise unknown(kind, name, set(valid))


def main(suites: Sequence[Suite], argv: Sequence[str] | None = None) -> None:
    """Runs the suites as the command line asks.

    Exits with status 1 on a regression, and 2 on a usage error or with nothing to compare.
    """
    with reporting_errors():
        _run(suites, _parser().parse_args(argv))


def _run(suites: Sequence[Suite], args: argparse.Namespace) -> None:
    _check("suite", args.suite, [suite.name for suite in suites])
    suites = [suite for suite in suites if suite.name in (args.suite or [suite.name])]
    _check("function", args.fn, [name for s in suites for name in (*s.functions, *s.baselines)])
    if args.repeats < 1:
        raise ArchfitError(f"--repeats is {args.repeats}", "give 1 or more")
    if not (args.atol >= 0 and args.rtol >= 0):
        raise ArchfitError("--atol or --rtol is negative or not a number", "give 0 or more")
    if args.plot and args.plot.suffix not in (".png", ".svg", ".pdf"):
        raise ArchfitError(f"--plot cannot write {args.plot}", "name a .png, .svg or .pdf file")
    if args.fail_if_regression and not args.compare:
        raise ArchfitError(
            "--fail-if-regression has nothing to compare with", "add --compare LABEL"
        )
    here = machine()
    saved = {
        name: saved_runs.load(saved_runs.find(args.results_dir, here, name))
        for name in args.compare
    }
    path = saved_runs.path_of(args.results_dir, here, args.label) if args.label else None
    if args.plot:
        # This is imported before the run, so that a missing matplotlib wastes no time.
        from archfit.bench.plots import plot

    if not args.quiet:
        print(", ".join(here) + "\n")
    comparisons, own = [], []
    for suite in suites:
        results = _measure(suite, args)
        if not results:
            continue
        if path:  # after each suite, so that an interruption loses little
            saved_runs.save(path, args.label, here, results)
        own += [result for result in results if result.function in suite.functions]
        comparisons.append(comparison := compare(suite, results, saved))
        if args.markdown and not args.quiet:
            print(comparison.markdown(), flush=True)
        elif not args.quiet:
            show_table(comparison.title, *comparison.table())
        for result in results:
            if result.skipped:
                say(f"skipped {suite.name}, {result.case}, {result.function}: {result.skipped}")
    if path and not args.quiet:
        say(f"saved {path}")
    if args.plot:
        plot(comparisons, args.plot, ", ".join(here))
    if args.fail_if_regression:
        _fail_on_regression(suites, own, saved, args)


def _measure(suite: Suite, args: argparse.Namespace) -> list[Result]:
    functions, mode = _functions(suite, args), Mode(args.backward, args.graph or suite.graph)
    results: list[Result] = []
    verb = None if args.quiet else f"timed {suite.name}"
    with progress(verb, len(suite.cases)) as report, gradients_for(mode):
        for case in suite.cases if functions else ():
            results += measure_case(suite, case, functions, mode, args.repeats)
            report(results[-1].case)
    return results


def _fail_on_regression(
    suites: Sequence[Suite], results: Sequence[Result], saved: SavedRuns, args: argparse.Namespace
) -> None:
    compared, worse = regressions(results, saved, args.atol, args.rtol)
    if not compared:
        raise ArchfitError(
            f"nothing to compare with: no result of this run is in {', '.join(saved)}",
            "save the same suites, functions and mode with --label first",
        )
    worse += removed_results(suites, saved)
    for line in worse:
        say(f"regression: {line}")
    if worse:
        raise SystemExit(1)
