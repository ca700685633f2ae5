"""Find and import a user's code, which is named as `module:attribute` or `file.py:attribute`."""

import ast
import contextlib
import functools
import importlib
import importlib.util
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sojourn.errors import InputError

_imported: dict[Path, bytes] = {}  # users' source files, as this process last imported them


def is_reference(name: str) -> bool:
    module, _, attribute = name.rpartition(":")
    return bool(module) and "://" not in name and all(map(str.isidentifier, attribute.split(".")))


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
        _forget_if_edited(source_files(reference))
        return functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    except Exception as error:
        raise InputError(f"{key}: cannot import {reference}: {describe(error)}") from error


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def place_in_users_code(error: BaseException) -> str:
    """Return " (file.py, line 7)" for the innermost frame outside the libraries, if any is."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename).resolve()
        if file.is_file() and _installed_folders().isdisjoint(file.parents):
            return f" ({file.name}, line {frame.lineno})"
    return ""


def _installed_folders() -> set[Path]:
    libraries = map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))
    return {Path(folder).resolve() for folder in (*libraries, str(Path(__file__).parents[1]))}


def source_files(reference: str) -> list[Path]:
    """Return the reference's file, and the user's files that it imports, however indirectly."""
    module = reference.rpartition(":")[0]
    if module == "__main__":  # a script has no spec, and a notebook has no file either
        if not Path(module := getattr(sys.modules[module], "__file__", "")).is_file():
            return []
    elif not module.endswith(".py"):
        spec = importlib.util.find_spec(module)
        if not (module := (spec and spec.has_location and spec.origin) or ""):
            return []
    files = [Path(module).resolve()]
    roots = [_package_of(files[0])[0], *(Path(folder).resolve() for folder in sys.path)]
    installed = _installed_folders()
    for file in files:  # which grows meanwhile
        for found in _imports_of(file, roots):
            if found not in files and installed.isdisjoint(found.parents):
                files.append(found)
    return files


def _imports_of(file: Path, roots: list[Path]) -> Iterator[Path]:
    """Yield the files that this one imports. It is parsed, so imports in functions count too."""
    tree = ast.Module([], [])
    with contextlib.suppress(SyntaxError, ValueError, OSError):  # importing it says what is wrong
        tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
        for alias in node.names:
            parts = f"{package}.{alias.name}".strip(".").split(".")
            for root in file.parents[level - 1 : level] if level else roots:
                stems = [root.joinpath(*parts[: depth + 1]) for depth in range(len(parts))]
                paths = [each for s in stems for each in (Path(f"{s}.py"), s / "__init__.py")]
                if found := [path.resolve() for path in paths if path.is_file()]:
                    yield from found
                    break


def _forget_if_edited(files: list[Path]) -> None:
    """Unload edited modules, or a second run in a notebook would run the code of the first."""
    sources = {file: file.read_bytes() for file in files}
    if any(_imported.get(file, source) != source for file, source in sources.items()):
        for name, module in list(sys.modules.items()):
            path = getattr(module, "__dict__", {}).get("__file__")
            if path and name != "__main__" and Path(path).resolve() in sources:
                del sys.modules[name]
    _imported.update(sources)


def _package_of(file: Path) -> tuple[Path, list[str]]:
    """Return the folder from which a file is imported, and the parts of its module's name."""
    root, parts = file.parent, [] if file.stem == "__init__" else [file.stem]
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    return root, parts


def _expose(file: Path) -> str:
    """Put the file's package on the path, as running it would, and return its module's name."""
    file.stat()
    root, parts = _package_of(file)
    if sys.path[0] != str(root):
        sys.path.insert(0, str(root))
    loaded = getattr(sys.modules.get(parts[0]), "__file__", None)
    if loaded and not Path(loaded).resolve().is_relative_to(root):
        # Many projects have a `task.py`, and an earlier run may have imported another's.
        for name in [name for name in sys.modules if name.split(".")[0] == parts[0]]:
            del sys.modules[name]
    importlib.invalidate_caches()
    return ".".join(parts)
