"""From a plan to binaries: the commands, where they run, and the cache of their results."""
