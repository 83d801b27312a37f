"""Reuses objects and links, keyed by what the compiler and the linker say that they read."""
