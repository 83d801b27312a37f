"""On pip's PYTHONPATH. In each process that pip starts for a build, it swaps in `pip_backend`."""

import contextlib
import importlib
import os
import sys

# Where pip names the backend, before and since pip 24.1.
for _prefix in ("PEP517_", "_PYPROJECT_HOOKS_"):
    if f"{_prefix}BUILD_BACKEND" in os.environ:
        os.environ[f"{_prefix}BUILD_BACKEND"] = "_archfit_child.pip_backend"
        for _name in [name for name in os.environ if name.startswith(f"{_prefix}BACKEND_PATH")]:
            del os.environ[_name]

# The user's own sitecustomize, which may set up certificates or proxies, must still run.
_folder, _this = os.path.dirname(__file__), sys.modules.pop(__name__)
sys.path.remove(_folder)
with contextlib.suppress(ImportError):
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, _this)
sys.path.append(_folder)
