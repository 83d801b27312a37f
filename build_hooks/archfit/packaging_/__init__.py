"""Connects archfit to setuptools. The underscore avoids a clash with the `packaging` library."""
