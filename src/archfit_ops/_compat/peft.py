"""The private interfaces of peft that this package uses. peft is not imported."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn


def wrap_adapter_injection(
    around: Callable[[nn.Module], AbstractContextManager[None]],
    before_parameters: Callable[[nn.Module, list[str]], None],
) -> None:
    """Makes peft add its adapters inside `with around(model)`. peft must be imported already.

    It will also call `before_parameters(model, names)` before it adapts `target_parameters`.
    """
    tuner = sys.modules["peft.tuners.tuners_utils"].BaseTuner
    if not hasattr(tuner, "_inject_parameters"):  # a release that adapts only whole modules
        return
    inject_adapter, inject_parameters = tuner.inject_adapter, tuner._inject_parameters

    @functools.wraps(inject_adapter)
    def new_inject_adapter(self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with around(model):
            return inject_adapter(self, model, *args, **kwargs)

    @functools.wraps(inject_parameters)
    def new_inject_parameters(
        self: Any, peft_config: Any, model: nn.Module, *args: Any, **kwargs: Any
    ) -> Any:
        before_parameters(model, peft_config.target_parameters)
        return inject_parameters(self, peft_config, model, *args, **kwargs)

    tuner.inject_adapter, tuner._inject_parameters = new_inject_adapter, new_inject_parameters
