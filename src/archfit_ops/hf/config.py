"""`Int8Config`, which transformers' and diffusers' `from_pretrained` both take."""

from collections.abc import Iterable
from typing import Any

from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from archfit_ops.layers.frozen_format import FORMAT


class _MethodName(str):
    """A string with a `value`, since diffusers expects `quant_method` to be an enum member."""

    @property
    def value(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _MethodName, (str(self),)


# Both libraries print a `quant_method` that they do not know, so ours is the module to import.
QUANT_METHOD = "archfit_ops.hf"
# This is the saved `quantization_config`. The tensors show which layers are int8 and rotated.
SAVED = {"quant_method": QUANT_METHOD, "format": FORMAT}


def _names(patterns: str | Iterable[str], argument: str) -> list[str]:
    names = [patterns] if isinstance(patterns, str) else list(patterns)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} takes module names and glob patterns here, not {names!r}")
    return names


@register_quantization_config(QUANT_METHOD)
class Int8Config(QuantizationConfigMixin):
    """Makes `from_pretrained(name, quantization_config=Int8Config())` load a frozen model.

    Each float weight is frozen as it is read. An int8 checkpoint loads as it was saved, whatever
    these arguments say.

    Args:
        skip: Module names or glob patterns to leave in float, with their children.
        rotate: Whether to apply a Hadamard rotation to each Linear's weight and input, which lowers
            the error.
        include: Layers to freeze although they would stay in float by default, given as for `skip`.
    """

    def __init__(
        self,
        skip: str | Iterable[str] = (),
        rotate: bool = True,
        *,
        include: str | Iterable[str] = (),
    ) -> None:
        self.quant_method = _MethodName(QUANT_METHOD)  # type: ignore[assignment]
        self.format = FORMAT
        self.skip, self.include = _names(skip, "skip"), _names(include, "include")
        self.rotate = rotate

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        arguments = {key: value for key, value in config_dict.items() if key != "quant_method"}
        if (saved := arguments.pop("format", FORMAT)) not in range(1, FORMAT + 1):
            raise ValueError(
                f"this checkpoint has format {saved}, and this release reads formats "
                f"up to {FORMAT}; upgrade archfit-ops"
            )
        return super().from_dict(  # type: ignore[no-untyped-call]
            arguments, return_unused_kwargs, **kwargs
        )
