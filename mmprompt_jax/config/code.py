"""Imports the user's own classes, and knows their code by its hash."""

import ast
import contextlib
import hashlib
import importlib
import pathlib
import re
import sys
from collections.abc import Iterator

from ml_collections import ConfigDict

from data_pipelines.errors import UserError

_OURS = ("mmprompt_jax", "data_pipelines")
_classes: dict[tuple[str, str], type] = {}


def find(reference: str) -> pathlib.Path:
    """Returns the folder from which `module:Class` is imported."""
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", reference):
        raise UserError(f"{reference!r} does not name a class as module:Class does.")
    for folder in map(pathlib.Path, [*sys.path, "."]):
        if _module_files(reference.partition(":")[0], folder):
            return folder.absolute()
    raise UserError(f"The file of {reference} is not beside the config, or on Python's path.")


def hashes(reference: str, folder: pathlib.Path) -> str:
    """Lists the class's file and the user's files that it imports, as FILE=SHA256,..."""
    files = imported_by(_module_files(reference.partition(":")[0], folder), folder)
    # Line ends are left out, since git changes them between systems.
    contents = {name: b"\n".join(path.read_bytes().splitlines()) for name, path in files.items()}
    return ",".join(f"{name}={hashlib.sha256(x).hexdigest()}" for name, x in contents.items())


def changed_files(former: str, current: str) -> str:
    entries = set(former.split(",")) ^ set(current.split(","))
    return ", ".join(sorted({entry.partition("=")[0] for entry in entries if entry}))


def load(reference: str, folder: pathlib.Path) -> type:
    """Imports a class as its files are now, unless that has been done."""
    module, _, name = reference.partition(":")
    key = reference, hashes(reference, folder)
    if key not in _classes:
        with importing(_module_files(module, folder), folder):
            found = getattr(importlib.import_module(module), name, None)
        if not hasattr(found, "__dataclass_fields__"):
            raise UserError(f"{reference} is not a Method, a Tower or a Source.")
        _classes[key] = found  # type: ignore[assignment]
        sys.path.append(str(folder))  # For imports inside its functions.
    return _classes[key]


def loaded(reference: str, listed_hashes: str) -> type | None:
    """Returns the class if this very code has been imported, and never imports it."""
    return _classes.get((reference, listed_hashes))


@contextlib.contextmanager
def importing(files: list[pathlib.Path], folder: pathlib.Path) -> Iterator[None]:
    """Lets these files import their neighbours, afresh: a file may have been edited since."""
    for name in imported_by(files, folder):
        module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        if module not in sys.stdlib_module_names:
            sys.modules.pop(module, None)
    importlib.invalidate_caches()
    sys.path.insert(0, str(folder))
    # Python would take a file edited within a second for the one that it compiled.
    former, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = former
        sys.path.remove(str(folder))


def imported_by(files: list[pathlib.Path], folder: pathlib.Path) -> dict[str, pathlib.Path]:
    """Returns these files and those in the folder that they import, by their paths within it."""
    found, waiting = {}, list(files)
    installed = folder.name in ("site-packages", "dist-packages")
    while waiting:
        path = waiting.pop()
        place = path.relative_to(folder)
        if place.as_posix() not in found:
            found[place.as_posix()] = path
            for module in _imports(path, place.parts[:-1]):
                top = module.partition(".")[0]
                if top not in _OURS and (top == place.parts[0] or not installed):
                    waiting += _module_files(module, folder)
    return dict(sorted(found.items()))


def files_of(config: ConfigDict) -> dict[str, pathlib.Path]:
    """Returns the files of the user's classes that a config names, by their import paths."""
    own = [x for x in config.values() if isinstance(x, ConfigDict) and "use" in x]
    names = [(x.folder, entry.partition("=")[0]) for x in own for entry in x.sha256.split(",")]
    return {name: pathlib.Path(folder, name) for folder, name in names}


def _imports(path: pathlib.Path, package: tuple[str, ...]) -> Iterator[str]:
    try:
        nodes = ast.walk(ast.parse(path.read_bytes(), str(path)))
    except SyntaxError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}") from None
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) + 1 - node.level] if node.level else ()
            base = [*above, *filter(None, [node.module])]
            yield from (".".join(base + x) for x in [[], *([alias.name] for alias in node.names)])


def _module_files(module: str, folder: pathlib.Path) -> list[pathlib.Path]:
    """Returns a module's file after those of its packages, or nothing if it is not there."""
    parts = module.split(".")
    packages = [folder.joinpath(*parts[: n + 1], "__init__.py") for n in range(len(parts))]
    single = folder.joinpath(*parts[:-1], f"{parts[-1]}.py")
    if not module or not (packages[-1].is_file() or single.is_file()):
        return []
    return [path for path in (*packages, single) if path.is_file()]
