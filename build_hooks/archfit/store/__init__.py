"""The wheel store: finished binaries that machines share through a directory."""
