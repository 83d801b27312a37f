"""Probes inspect the machine. None imports torch or loads the CUDA driver into this process."""
