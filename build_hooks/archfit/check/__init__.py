"""`archfit check`: whether installed binaries fit this torch and these GPUs."""
