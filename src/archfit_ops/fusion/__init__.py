"""Runs the modules around int8 layers in fewer kernels. docs/int8/ops.md says which, and when."""
