"""What the project and the user say: pyproject.toml, setup.py, settings and the lock."""
