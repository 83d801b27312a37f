"""The operators in `torch.ops.archfit_ops`, and the public functions that call them."""
