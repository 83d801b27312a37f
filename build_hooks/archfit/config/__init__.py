"""Reads a project's configuration: pyproject.toml, setup.py, the settings and the lock."""
