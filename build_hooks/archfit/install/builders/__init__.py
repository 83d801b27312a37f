"""Holds a builder for each kind of source tree. All are subclasses of `plain.Builder`."""
