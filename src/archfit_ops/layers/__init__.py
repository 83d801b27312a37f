"""The converted and frozen versions of single layers. A layer keeps its class: see `forms`."""
