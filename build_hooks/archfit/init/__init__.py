"""`archfit init`: turns a setup.py into a pyproject.toml."""
