"""Compiles and links a plan's extensions, caches the results and checks the binaries."""
