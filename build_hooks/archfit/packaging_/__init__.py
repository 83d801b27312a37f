"""The setuptools glue. The underscore keeps it apart from the `packaging` library."""
