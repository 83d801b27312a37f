"""Spares the compilers the declarations in torch's headers that a source cannot reach."""
