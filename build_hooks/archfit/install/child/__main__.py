"""`python THIS_FOLDER MODULE DESCRIPTOR` calls `main` in one of this folder's modules."""

import importlib
import importlib.util
import os
import sys

_PACKAGE = "_archfit_child"

if __name__ == "__main__":
    _folder = os.path.dirname(__file__)
    sys.path.remove(_folder)
    _spec = importlib.util.spec_from_file_location(_PACKAGE, os.path.join(_folder, "__init__.py"))
    assert _spec, "this folder is a package"
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(_spec)
    importlib.import_module(f"{_PACKAGE}.channel").connect(int(sys.argv.pop()))
    importlib.import_module(f"{_PACKAGE}.{sys.argv.pop()}").main()
