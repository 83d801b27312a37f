"""`archfit check`: decides whether installed binaries work with this torch and these GPUs."""
