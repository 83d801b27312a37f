"""`Int8Config`, which transformers' and diffusers' `from_pretrained` both take."""

from collections.abc import Iterable
from typing import Any

from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from archfit_ops.layers.frozen_format import FORMAT


class _MethodName(str):
    """diffusers takes a method's name to be a member of an enumeration."""

    @property
    def value(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _MethodName, (str(self),)


# Both libraries print a method that they do not know, so this one is the module to import.
QUANT_METHOD = "archfit_ops.hf"
SAVED = {"quant_method": QUANT_METHOD, "format": FORMAT}  # the tensors say all the rest


def _names(patterns: str | Iterable[str], argument: str) -> list[str]:
    names = [patterns] if isinstance(patterns, str) else list(patterns)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} takes module names and glob patterns here, not {names!r}")
    return names


@register_quantization_config(QUANT_METHOD)
class Int8Config(QuantizationConfigMixin):
    """For `from_pretrained(name, quantization_config=Int8Config())`, with `freeze`'s arguments."""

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
