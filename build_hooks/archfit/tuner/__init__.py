"""The tuner compiles, checks and times candidates. It records each failure and goes on."""
