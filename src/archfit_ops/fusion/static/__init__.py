"""Implements `freeze(model, calibration=...)`, which keeps images int8 between convolutions.

`calibration` measures the scales, and `storage` keeps them in buffers. `program` then traces each
captured module (`tracing`), groups its nodes into kernels (`planning`) and generates a function
that calls them (`rewriting`). `guard` and `weight_check` decide on each call whether that function
is still valid.
"""
