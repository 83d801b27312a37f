"""From a plan to binaries: commands, the cache, and a ninja graph for what it lacks."""
