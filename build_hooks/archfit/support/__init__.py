"""Utilities for the rest of archfit. They know nothing about its plans or projects."""
