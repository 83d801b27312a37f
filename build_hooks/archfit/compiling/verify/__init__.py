"""Checks that the toolchain works, that binaries load, and that they use only the declared ABIs."""
