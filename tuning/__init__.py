"""Inputs and references for the tuner. The TOML files beside them hold the search spaces."""
