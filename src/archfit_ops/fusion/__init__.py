"""Runs the modules around int8 layers in fewer kernels. docs/fusion.md says which, and when."""
