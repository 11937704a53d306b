"""`python boot.py MODULE` calls that module's `main`, in an interpreter that may have another stepscope or none."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load_package() -> None:
    """By path, because a handler must not see our neighbours."""
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(_HERE)]
    spec = PathFinder.find_spec("stepscope", [os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))])
    assert spec is not None and spec.loader is not None
    sys.modules["stepscope"] = package = module_from_spec(spec)
    spec.loader.exec_module(package)


if __name__ in ("__main__", "__mp_main__"):  # The second is a child that a handler spawns.
    _load_package()
if __name__ == "__main__":
    import_module(sys.argv.pop(1)).main()
