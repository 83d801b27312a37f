"""For `python setup.py build_ext --inplace`. What to build is declared in pyproject.toml."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent / "build_hooks"))

import archfit

archfit.setup()
