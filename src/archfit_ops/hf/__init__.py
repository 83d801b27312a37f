"""Frozen models in transformers. Importing this registers the quantizer with `from_pretrained`."""

from archfit_ops.hf.loading import from_pretrained
from archfit_ops.hf.quantizer import Int8Config

__all__ = ["Int8Config", "from_pretrained"]
