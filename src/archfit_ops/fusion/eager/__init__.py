"""Fuses without a compiler, by reading from a module's source which children can run together.

`modules` gives each module a rule. A rule is called as `rule(module, original_forward, ...)` in
place of `forward`. For the report it has a `description`, and an `obstacle(module)` that returns
why a call would run unfused, or None.
"""
