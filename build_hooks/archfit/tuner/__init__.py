"""The tuner: compile, verify, then time. A candidate that fails is a result."""
