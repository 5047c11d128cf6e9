"""Imports the user's own classes, and records their source files by hash.

A config names such a class by a reference of the form `module:Class`. A run stores the hashes of
the class's file and of the user's files that it imports, so that a later edit is noticed.

Each file has two hashes, and counts as unchanged if either still matches. That of its syntax tree
lets comments, docstrings and layout change. That of its text still matches under another version
of Python, whose trees differ, and is the only one that older runs have.
"""

import ast
import contextlib
import hashlib
import importlib
import pathlib
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from data_pipelines.errors import UserError

_OUR_PACKAGES = ("mmprompt_jax", "data_pipelines")
_TREE_FORMAT = "ast1"  # The version of the way in which a syntax tree is hashed.
_DOCUMENTED_NODES = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
# The classes imported so far, by their reference and the `hashes` of their files at that time.
_classes: dict[tuple[str, str], type] = {}


def find(reference: str) -> pathlib.Path:
    """Returns the folder, on Python's path or the working one, that holds a reference's module."""
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", reference):
        raise UserError(f"{reference!r} does not name a class as module:Class does.")
    module = reference.partition(":")[0]
    for folder in map(pathlib.Path, [*sys.path, "."]):
        if _module_files(module, folder):
            return folder.absolute()
    raise UserError(f"The file of {reference} is not beside the config, or on Python's path.")


def hashes(reference: str, folder: pathlib.Path) -> str:
    """Lists the class's file and the user's files that it imports, with their SHA-256 hashes.

    The entries stand between commas, and each has the form FILE=TEXT_HASH+ast1:TREE_HASH.
    """
    module = reference.partition(":")[0]
    entries = []
    for name, path in imported_by(_module_files(module, folder), folder).items():
        # All line ends count as the same, since git changes them between systems.
        text = b"\n".join(path.read_bytes().splitlines())
        tree = ast.dump(_without_docstrings(_parse(path))).encode()
        text_hash = hashlib.sha256(text).hexdigest()
        tree_hash = hashlib.sha256(tree).hexdigest()
        entries.append(f"{name}={text_hash}+{_TREE_FORMAT}:{tree_hash}")
    return ",".join(entries)


def changed_files(former: str, current: str) -> str:
    """Returns the names of the files whose code differs between two results of `hashes`, or ""."""
    former_hashes = _hashes_by_file(former)
    current_hashes = _hashes_by_file(current)
    changed = [
        name
        for name in sorted(former_hashes | current_hashes)
        if former_hashes.get(name, set()).isdisjoint(current_hashes.get(name, set()))
    ]
    return ", ".join(changed)


def unused_keys(first: Mapping[str, Any], second: Mapping[str, Any]) -> set[str]:
    """Returns the keys of the user's classes that are switched off in both of two configs.

    The configs are given as values by dotted key. They train the same model whatever these keys
    say, and so even if the code has been edited between them.
    """
    unused = set()
    for key in {*first, *second}:
        section = key.partition(".")[0]
        title_key = f"{section}.title"  # Only a class that takes part in the run has a title.
        if f"{section}.use" in first and first.get(title_key) == second.get(title_key) == "":
            unused.add(key)
    return unused


def load(reference: str, folder: pathlib.Path) -> type:
    """Returns the class, importing it again only if its files have changed since the last time."""
    module, _, class_name = reference.partition(":")
    key = reference, hashes(reference, folder)
    if key not in _classes:
        with importing(_module_files(module, folder), folder):
            user_class = getattr(importlib.import_module(module), class_name, None)
        if user_class is None or not hasattr(user_class, "__dataclass_fields__"):
            raise UserError(f"{reference} is not a Method, a Tower or a Source.")
        _classes[key] = user_class
        sys.path.append(str(folder))  # Its functions may import the files beside it later.
    return _classes[key]


def loaded(reference: str, listed_hashes: str) -> type | None:
    """Returns the class if it has been imported from the code with these hashes, and else None."""
    # The latest import is preferred, since its tracebacks have the files' present line numbers.
    for (loaded_reference, loaded_hashes), user_class in reversed(_classes.items()):
        if loaded_reference == reference and not changed_files(listed_hashes, loaded_hashes):
            return user_class
    return None


@contextlib.contextmanager
def importing(files: list[pathlib.Path], folder: pathlib.Path) -> Iterator[None]:
    """Puts the folder first on Python's path, so that these files can import their neighbours.

    Neighbours that were imported before are forgotten, since they may have been edited since.
    """
    for name in imported_by(files, folder):
        module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        if module not in sys.stdlib_module_names:
            sys.modules.pop(module, None)
    importlib.invalidate_caches()
    sys.path.insert(0, str(folder))
    # Python dates bytecode to the second, so it would miss an edit made within that second.
    former_setting = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = former_setting
        sys.path.remove(str(folder))


def imported_by(files: list[pathlib.Path], folder: pathlib.Path) -> dict[str, pathlib.Path]:
    """Returns these files and all in the folder that they import, by their paths within it.

    The files are parsed and not run. Among installed packages, only imports that stay within the
    same package are followed, or every library that it uses would count as the user's code.
    """
    is_installed = folder.name in ("site-packages", "dist-packages")
    visited = {}
    waiting = list(files)
    while waiting:
        path = waiting.pop()
        relative = path.relative_to(folder)
        if relative.as_posix() in visited:
            continue
        visited[relative.as_posix()] = path
        for module in _imported_modules(path, package=relative.parts[:-1]):
            top_package = module.partition(".")[0]
            is_other_library = is_installed and top_package != relative.parts[0]
            if top_package not in _OUR_PACKAGES and not is_other_library:
                waiting += _module_files(module, folder)
    return dict(sorted(visited.items()))


def files_of(config: ConfigDict) -> dict[str, pathlib.Path]:
    """Returns the files of the user's classes that a config names, by their relative paths."""
    files = {}
    for section in config.values():
        if isinstance(section, ConfigDict) and "use" in section:
            for name in _hashes_by_file(section.sha256):
                files[name] = pathlib.Path(section.folder, name)
    return files


def _hashes_by_file(listed_hashes: str) -> dict[str, set[str]]:
    """Returns the one or two hashes of each file in a result of `hashes`, by the file's name."""
    hashes_by_file = {}
    for entry in filter(None, listed_hashes.split(",")):
        name, _, file_hashes = entry.partition("=")
        hashes_by_file[name] = set(file_hashes.split("+"))
    return hashes_by_file


def _parse(path: pathlib.Path) -> ast.Module:
    """Returns a file's syntax tree, or raises a `UserError` that names the line of a mistake."""
    try:
        return ast.parse(path.read_bytes(), str(path))
    except SyntaxError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}") from None


def _without_docstrings(tree: ast.Module) -> ast.Module:
    """Removes the docstrings from a syntax tree, and returns the tree."""
    for node in ast.walk(tree):
        if isinstance(node, _DOCUMENTED_NODES) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree


def _imported_modules(path: pathlib.Path, package: tuple[str, ...]) -> Iterator[str]:
    """Yields the absolute name of all that a file's import statements may name as a module.

    `package` holds the parts of the name of the file's own package, for its relative imports.
    """
    for node in ast.walk(_parse(path)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.name
        elif isinstance(node, ast.ImportFrom):
            parts = list(package[: len(package) + 1 - node.level]) if node.level else []
            if node.module:
                parts.append(node.module)
            yield ".".join(parts)
            for alias in node.names:  # In `from a import b`, b may be a module too.
                yield ".".join([*parts, alias.name])


def _module_files(module: str, folder: pathlib.Path) -> list[pathlib.Path]:
    """Returns the files that importing a module from the folder would run, or [] if it is absent.

    These are the `__init__.py` of each package on the way, and then the module's own file.
    """
    parts = module.split(".")
    package_files = [
        folder.joinpath(*parts[:depth], "__init__.py") for depth in range(1, len(parts) + 1)
    ]
    module_file = folder.joinpath(*parts[:-1], f"{parts[-1]}.py")
    if not module or not (package_files[-1].is_file() or module_file.is_file()):
        return []
    return [path for path in (*package_files, module_file) if path.is_file()]
