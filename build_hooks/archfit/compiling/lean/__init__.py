"""Speeds up compiles by pruning the declarations in torch's headers that a source cannot use."""
