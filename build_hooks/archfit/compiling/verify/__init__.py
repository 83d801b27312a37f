"""Proves that a toolchain works, and that a binary loads and keeps its promises."""
