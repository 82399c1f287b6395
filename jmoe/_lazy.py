"""Lets a package offer names whose modules load on first use, as PEP 562 allows."""

import importlib
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence


def lazy_exports(
    package: str, exports: Mapping[str, Sequence[str]]
) -> tuple[Callable[[str], object], Callable[[], list[str]], list[str]]:
    """The `__getattr__`, `__dir__` and `__all__` of `package`. Its submodules load on use too.

    Args:
        package: The `__name__` of the caller.
        exports: For each module, the names that the package offers from it.
    """
    namespace = vars(sys.modules[package])
    homes = {name: module for module, names in exports.items() for name in names}
    found = pkgutil.iter_modules(namespace["__path__"])
    submodules = {module.name for module in found if not module.name.startswith("_")}

    def load(name: str) -> object:
        if name in submodules:
            return importlib.import_module(f"{package}.{name}")
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = getattr(importlib.import_module(homes[name]), name)
        return namespace[name]

    return load, lambda: sorted({*namespace, *homes, *submodules}), sorted(homes)
