"""`compile_config`, which makes a compiled `generate` do less CPU and GPU work for each token."""

from collections.abc import Sequence
from typing import Any

from transformers import CompileConfig

from archfit_ops._compat.torch import is_guard_on_a_childs_class

# A Dynamo guard with one of these in its name only checks that `forward` still leads to the
# module's form (see `layers.forms`).
_ON_THE_WAY_TO_A_FORM = (".forward.__self__", ".forward.__func__", "._archfit_replaced")


def _guard_filter(guards: Sequence[Any]) -> list[bool]:
    """Returns, for each of Dynamo's guards, whether to keep it."""

    def is_needed(name: str) -> bool:
        leads_to_a_form = any(part in name for part in _ON_THE_WAY_TO_A_FORM)
        return not (leads_to_a_form or is_guard_on_a_childs_class(name))

    return [is_needed(guard.name) for guard in guards]


def compile_config() -> Any:
    """Returns a `CompileConfig` to pass to `generate` as `compile_config`, with a static cache.

    Like transformers' default, it uses CUDA graphs. It also keeps grouped-query attention from
    copying the cache, and drops slow checks from each call. Compiled code still notices other
    weights, adapters and shapes, but not a `forward` that was replaced after it was compiled.
    """
    # Inductor is slow to import.
    from archfit_ops.fusion.inductor.grouped_queries import FoldQueryGroups

    options = {
        "triton.cudagraphs": True,
        "guard_filter_fn": _guard_filter,
        "pre_grad_custom_pass": FoldQueryGroups(),
    }
    return CompileConfig(mode=None, options=options)  # type: ignore[arg-type]
