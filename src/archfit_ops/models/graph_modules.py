"""Lets an `fx.GraphModule` keep its load hooks and its training guard when it is copied or pickled.

torch rebuilds such a module from its attributes, and keeps only some. Attributes that refer to the
module itself would also make pickling recurse without end, so they are restored afterwards.
"""

import copy
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import fx, nn

from archfit_ops._compat.torch import LOAD_HOOKS_PREFIX

_RESTORED_PREFIXES = ("_archfit", LOAD_HOOKS_PREFIX)
_METHODS = ("__reduce_ex__", "__deepcopy__")


def keep_hooks_in_copies(module: nn.Module) -> None:
    if isinstance(module, fx.GraphModule):
        reference = weakref.ref(module)
        methods = partial(_reduce, reference), partial(_deepcopy, reference)
        vars(module).update(zip(_METHODS, methods, strict=True))


def restore(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Sets the attributes that torch left out of a copy. Pickled models name this function."""
    vars(module).update(state)
    keep_hooks_in_copies(module)


def _state_of(module: nn.Module) -> dict[str, Any]:
    return {k: v for k, v in vars(module).items() if k.startswith(_RESTORED_PREFIXES)}


def _reduce(reference: Any, protocol: int) -> tuple[Any, ...]:
    module = reference()
    rebuild, (attributes, *others) = module.__reduce__()
    state = _state_of(module)
    early = {name: value for name, value in attributes.items() if name not in (*state, *_METHODS)}
    return rebuild, (early, *others), state, None, None, restore


def _deepcopy(reference: Any, memo: dict[int, Any]) -> nn.Module:
    module = reference()
    twin: nn.Module = type(module).__deepcopy__(module, memo)
    restore(twin, copy.deepcopy(_state_of(module), memo))
    return twin
