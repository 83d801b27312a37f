"""Runs the modules around int8 layers in fewer kernels. docs/ops.md says which, and when."""
