"""Builds this example with the archfit of its checkout. Your own project needs no such file."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1].with_name("build_hooks")))

from archfit.backend import *  # noqa: F403
