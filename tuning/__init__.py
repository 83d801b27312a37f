"""The tuner's inputs and references for each kernel. The TOML files hold the search spaces."""
