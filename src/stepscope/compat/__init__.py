"""Programs that were written for other tools. `docs/migrating.md` says how to run them."""

# This file is loaded at the start of every process under `stepscope run`, so it imports nothing until asked.
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

__all__ = ["install"]

_SDK = ("sagemaker", "smdebug_rulesconfig")
_PACKAGES = {"smdebug"}  # Those that are aliased. A script under a plain `stepscope run` may need the real SDK.


def install() -> None:
    """Make `import smdebug` and `import sagemaker` give stepscope's, in spawned children too.

    They win over the originals, where those are installed.
    """
    _alias(*_SDK)
    if (folder := os.path.join(os.path.dirname(__file__), "path")) not in sys.path:
        sys.path.insert(1, folder)


def _alias(*more: str) -> None:
    _PACKAGES.update(more)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _PACKAGES and not getattr(module, "__name__", "").startswith(__name__):
            del sys.modules[name]
    sys.meta_path = [_ALIASES, *(finder for finder in sys.meta_path if finder is not _ALIASES)]


class _Aliases:
    """Each name is the very module under this package, so a class is the same by either name."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name.partition(".")[0] not in _PACKAGES:
            return None
        from importlib.util import find_spec, spec_from_loader

        if find_spec(f"{__name__}.{name}") is None:
            raise ModuleNotFoundError(
                f"No module named {name!r}: stepscope stands in for {name.partition('.')[0]} here, and lacks that "
                "part. Its docs/migrating.md lists what it has.",
                name=name,
            )
        return spec_from_loader(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: "ModuleSpec") -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        from importlib import import_module

        sys.modules[module.__name__] = import_module(f"{__name__}.{module.__name__}")


_ALIASES = _Aliases()
