"""Adapts frozen layers to the wrapper modules of peft and sentence-transformers.

Neither library offers a hook, so this uses torch's hook for when any module is given a child.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from archfit_ops._compat.torch import add_load_hook
from archfit_ops.layers.frozen import is_frozen
from archfit_ops.models.adapted_experts import let_peft_adapt_experts
from archfit_ops.models.freeze_layers import freeze_group, unfreeze
from archfit_ops.models.kinds import TORCH_KINDS, inherits_from
from archfit_ops.models.report import record_reasons
from archfit_ops.models.selection import Layer

_HOLDS_TRAINED_COPIES = "_archfit_holds_trained_copies"


def on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Prepares for frozen layers if `parent` is one of those wrappers. torch calls this hook."""
    if child is None:
        return
    if name == "modules_to_save" and inherits_from(parent, "peft.utils.other.ModulesToSaveWrapper"):
        vars(child)[_HOLDS_TRAINED_COPIES] = True
    elif _HOLDS_TRAINED_COPIES in vars(parent):
        # peft has copied the module in order to train the copy, which needs float weights.
        for module in filter(is_frozen, child.modules()):
            unfreeze(module)
    elif name == "model" and inherits_from(parent, "peft.tuners.tuners_utils.BaseTuner"):
        let_peft_adapt_experts()
    elif name == "linear" and _is_dense(parent):
        add_load_hook(parent, freeze_dense_as_saved, first=True)


def _is_dense(module: nn.Module) -> bool:
    cls = type(module)
    return cls.__name__ == "Dense" and cls.__module__.startswith("sentence_transformers.")


def freeze_dense_as_saved(dense: Any, state_dict: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Freezes the Linear in a sentence-transformers `Dense` if the state dict has it in int8.

    That library builds a float Dense and loads it, with no step in between. Pickled models name
    this function, so it must keep its name and module.
    """
    if f"{prefix}linear.weight_scale" in state_dict and not is_frozen(dense.linear):
        layer = Layer("linear", dense.linear, TORCH_KINDS[nn.Linear], None)
        freeze_group([layer], rotate=f"{prefix}linear.weight_rotation" in state_dict)
        record_reasons([layer])
