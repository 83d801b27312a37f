"""Opens what earlier releases stored. Importing this defines the names that their files refer to.

Format 1 of the state dict needs no reader of its own: it is compressed-tensors' layout, which
`layers.frozen_format` reads.
"""

from archfit_ops.old_formats import pickles, programs  # noqa: F401
