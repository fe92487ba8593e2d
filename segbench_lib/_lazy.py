"""Exports that are imported on first use, for a package whose modules are slow or unsafe to import early."""

import importlib
from collections.abc import Callable
from typing import Any


def on_first_use(package: str, **names_by_module: str) -> Callable[[str], Any]:
    """A package's `__getattr__`. Each keyword is one of its modules, with the names to export, parted by spaces."""
    homes = {name: module for module, names in names_by_module.items() for name in names.split()}

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)

    return find
