"""Holds the code that runs in the user's interpreter, as the package `_archfit_child`.

archfit need not be installed there, and a project may bring another release of it. So these modules
import each other by relative names, and nothing else of archfit.
"""
