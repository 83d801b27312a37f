"""The version of archfit. pyproject.toml reads it from here."""

VERSION = "0.2.0"
