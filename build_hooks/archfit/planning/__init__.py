"""Decisions: pure functions of the project, the settings, the probes and the lock."""
