"""Decides whether a step's headers may be pruned, and which."""

import re
from collections.abc import Sequence

from archfit.compiling.view import in_view
from archfit.planning.plan import Plan

_OF_TORCH = ("ATen", "c10", "torch")  # conda and Debian keep other libraries beside these
# With these, unused code is emitted, or the preprocessor leaves macros unexpanded.
_UNSUITED = re.compile(r"-f(keep-(inline|static)|directives-only|no-toplevel-reorder)")


def prunable_folders(plan: Plan, kind: str, flags: Sequence[str]) -> tuple[str, ...]:
    torch, host = plan.torch, plan.cuda_host_compiler if kind == "cuda" else plan.compiler
    if kind == "c" or not (torch and torch.root and plan.has_lean_headers(kind == "cuda")):
        return ()
    words = [*host.flags, *flags]
    # gcc warns of other things in preprocessed text, so `-Werror` would give another verdict.
    if _UNSUITED.search(" ".join(words)) or (kind != "cuda" and "-Werror" in words):
        return ()
    includes = filter(None, (torch.shared_include, torch.root / "include"))
    return tuple(f"{in_view(plan, folder / name)}/" for folder in includes for name in _OF_TORCH)
