"""`freeze(model, calibration=...)`: images that stay int8 from one convolution to the next."""
