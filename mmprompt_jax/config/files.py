"""Finds config files and applies command-line overrides to them."""

import contextlib
import os
import pathlib
import runpy
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from data_pipelines.errors import UserError, suggest
from mmprompt_jax.config import code, schema

Name = str | os.PathLike[str]

_PACKAGE = pathlib.Path(__file__).parent.parent
# Inside the package once installed, beside it in a checkout.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def find_config(name: Name) -> pathlib.Path:
    """Returns the file for a path, or for a shipped config such as `demo` or `qap/table`."""
    name = os.fspath(name)
    if pathlib.Path(name).is_file():
        return pathlib.Path(name)
    shipped = {
        path.relative_to(SHIPPED).with_suffix("").as_posix(): path for path in SHIPPED.rglob("*.py")
    }
    short = name.removeprefix("configs/").removesuffix(".py")
    if short not in shipped:
        raise UserError(f"{name} is neither a file nor a shipped config. {suggest(short, shipped)}")
    return shipped[short]


def beside(name: Name) -> contextlib.AbstractContextManager[None]:
    """Lets a config import the files beside it."""
    schema.keys()  # Our own imports come first, so that no file there can stand in for one.
    path = find_config(name).absolute()
    if path.suffix != ".py":
        raise UserError(f"{path} is not a config: that is a Python file with a get_config().")
    return code.importing([path], path.parent)


def run_config_file(name: Name) -> dict[str, Any]:
    """Returns what a config file defines. It is a Python program, and is run as one."""
    path = find_config(name)
    with beside(name):
        definitions = runpy.run_path(str(path))
    if "get_config" not in definitions:
        raise UserError(f"{path} does not define get_config().")
    return definitions


def load_config(name: Name, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Returns a config file's settings, with any overrides given by dotted key."""
    try:
        with beside(name):
            config = run_config_file(name)["get_config"]()
    except (AttributeError, KeyError, TypeError, ImportError) as error:
        # How a locked ConfigDict refuses an unknown key or a wrong type.
        raise UserError(f"{name}: {error}") from error
    if not isinstance(config, ConfigDict):
        raise UserError(f"{name}: get_config() must return a ConfigDict, not {config!r:.80}.")
    return override(config, overrides or {})


def local_files(name: Name) -> dict[str, pathlib.Path]:
    """Returns the user's files that a config imports or names, by their import paths."""
    path = find_config(name).absolute()
    imported = code.imported_by([path], path.parent)
    return {k: x for k, x in imported.items() if x != path} | code.files_of(load_config(name))


def override(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Sets dotted keys. Naming another backbone also drops what belonged to the former one."""
    checked = schema.checked(overrides, config)
    former: dict[str, Any] = {}
    has_pair = not checked.get("data.template", config.data.template)  # A language model has not.
    if checked.get("backbone.name") and (
        config.backbone.text or (config.backbone.image and has_pair)
    ):
        former = {"backbone.text": "", "backbone.image": "", "data.image_size": 0}
    elif checked.get("backbone.text") or (checked.get("backbone.image") and has_pair):
        former = {"backbone.name": ""}
    config.update_from_flattened_dict({**former, **checked})
    return config
