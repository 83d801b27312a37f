"""Caches objects and links, keyed by the files that the compiler and the linker report reading."""
