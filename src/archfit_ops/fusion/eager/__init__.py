"""Fusion without a compiler: a module's source shows which of its children can run together."""
