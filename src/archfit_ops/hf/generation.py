"""A way to compile `generate` that leaves the host and the GPU less to do for each token."""

from collections.abc import Sequence
from typing import Any

from transformers import CompileConfig

from archfit_ops._compat.torch import is_guard_on_a_childs_class

# How a guard's name shows that it only follows a module's `forward` to that of its form.
_ON_THE_WAY_TO_A_FORM = (".forward.__self__", ".forward.__func__", "._archfit_replaced")


def _needed(guards: Sequence[Any]) -> list[bool]:
    def is_needed(name: str) -> bool:
        leads_to_a_form = any(part in name for part in _ON_THE_WAY_TO_A_FORM)
        return not (leads_to_a_form or is_guard_on_a_childs_class(name))

    return [is_needed(guard.name) for guard in guards]


def compile_config() -> Any:
    """Returns transformers' usual `compile_config` for `generate`, with fewer checks on each call.

    It also keeps grouped-query attention from copying the cache. Compiled code still notices other
    weights, adapters and shapes. It does not notice a `forward` that was replaced after it was
    compiled.
    """
    # Inductor is slow to import.
    from archfit_ops.fusion.inductor.grouped_queries import FoldQueryGroups

    options = {
        "triton.cudagraphs": True,
        "guard_filter_fn": _needed,
        "pre_grad_custom_pass": FoldQueryGroups(),
    }
    return CompileConfig(mode=None, options=options)  # type: ignore[arg-type]
