"""Loads and saves frozen models with transformers and diffusers.

Importing this module makes their `from_pretrained` and `save_pretrained` handle frozen layers.
"""

import importlib
import importlib.util
from importlib.metadata import version

from packaging.version import Version

from archfit_ops.hf import refusals, saving
from archfit_ops.hf.generation import compile_config
from archfit_ops.hf.loading import from_pretrained
from archfit_ops.hf.quantizer import Int8Config
from archfit_ops.hf.saving import export_compressed_tensors

__all__ = ["Int8Config", "compile_config", "export_compressed_tensors", "from_pretrained"]

saving.install()
refusals.install()
# Before 0.35, diffusers lacks the interfaces that `diffusion` uses. It then refuses a frozen weight
# because of its shape.
if importlib.util.find_spec("diffusers") and Version(version("diffusers")) >= Version("0.35"):
    importlib.import_module("archfit_ops.hf.diffusion")
