"""Compiles old sources against a newer torch, CUDA or C++ library, and edits none of them."""
