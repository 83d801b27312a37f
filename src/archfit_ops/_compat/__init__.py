"""Holds every use of another library's private interface, so that a new release breaks one module.

Each library has one module, named after it. Two have a second for the part that needs a slow
import: `inductor` for torch's compiler, and `transformers_loading` for reading and writing
checkpoints.
"""
