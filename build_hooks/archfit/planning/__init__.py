"""Makes a build's decisions, as pure functions of the project, settings, probes and lock."""
