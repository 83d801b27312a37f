"""Identifies the platform, and finds the user's torch on those that archfit does not build on."""

import sys
import sysconfig
from pathlib import Path

from archfit.config.project import Project
from archfit.probes.environments import package_directory
from archfit.probes.machine import Machine

LINUX = "linux"  # with a torch for CUDA or the CPU, or with none
_SYSTEMS = {"win32": "windows", "darwin": "macos"}


def platform_of(project: Project, machine: Machine) -> str:
    """Returns linux, rocm, windows or macos, or `sys.platform` for any other system."""
    system = _SYSTEMS.get(sys.platform, sys.platform)
    if system == LINUX and project.config.torch is not None and machine.torch and machine.torch.hip:
        return "rocm"
    return system


def users_torch(platform: str, machine: Machine) -> Path | None:
    """Returns the folder of the user's torch.

    Outside Linux the installer cannot be inspected, but pip builds with the user's own interpreter.
    """
    if platform in (LINUX, "rocm"):
        return machine.environment.torch
    if visible := package_directory("torch"):
        return visible
    installed = Path(sysconfig.get_path("platlib"), "torch")
    return installed if installed.is_dir() else None
