"""Probes only look. None imports torch or loads the driver into this process."""
