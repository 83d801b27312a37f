"""One builder for each kind of source tree. They share the methods of `plain.Builder`."""
