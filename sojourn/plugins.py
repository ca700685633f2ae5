"""Users' code, named as `module:attribute` or `file.py:attribute`."""

import functools
import importlib
import sys
from pathlib import Path
from typing import Any

from sojourn.errors import InputError


def is_reference(name: str) -> bool:
    return all(part.isidentifier() for part in name.rpartition(":")[2].split(".")) and ":" in name


def anchor(reference: str, folder: Path) -> str:
    """Name a module in this folder by its file, so that the name holds from anywhere."""
    module, _, attribute = reference.rpartition(":")
    stem = folder / module.replace(".", "/")
    if module.endswith(".py"):
        return f"{(folder / module).resolve()}:{attribute}"
    for file in (Path(f"{stem}.py"), stem / "__init__.py"):
        if file.is_file():
            return f"{file.resolve()}:{attribute}"
    return reference


def load(reference: str, key: str) -> Any:
    module, _, attribute = reference.rpartition(":")
    try:
        if module.endswith(".py"):
            module = _expose(Path(module))
        return functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    except Exception as error:
        raise InputError(f"{key}: cannot import {reference}: {describe(error)}") from error


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _expose(file: Path) -> str:
    """Put the file's package on the path, as running it would, and return its module's name."""
    file.stat()
    root, parts = file.parent, [] if file.stem == "__init__" else [file.stem]
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    if sys.path[0] != str(root):
        sys.path.insert(0, str(root))
    loaded = getattr(sys.modules.get(parts[0]), "__file__", None)
    if loaded and not Path(loaded).resolve().is_relative_to(root):
        # Many projects have a `task.py`, and an earlier run may have imported another's.
        for name in [name for name in sys.modules if name.split(".")[0] == parts[0]]:
            del sys.modules[name]
    importlib.invalidate_caches()
    return ".".join(parts)
