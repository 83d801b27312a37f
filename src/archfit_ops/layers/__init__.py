"""What `convert` and `freeze` make of a single layer. It keeps its class: see `forms`."""
