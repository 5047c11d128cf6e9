"""Packs the code that goes to the hosts, laid out as in the wheel, with a list of what to install.

Only the packages' modules, their few data files and the config with its code are taken. The rest of
a checkout, where credentials, runs and virtual environments lie, is never read.
"""

import importlib.metadata
import io
import pathlib
import re
import sys
import tomllib
import zipfile
from collections.abc import Mapping

from data_pipelines.errors import UserError

# The checkout, or the folder that the wheel was installed into.
ROOT = pathlib.Path(__file__).resolve().parents[2]

_PATTERNS_TO_SEND = (
    "*.py",
    "py.typed",
    "openmoji/*",
    "hdr_tables/*.png",
    "planning/*.json",
    "reporting/*.jinja",
    "reporting/*.csv",
    "prediction/page/*",
    "exporting/*.txt",
)
# NAME==VERSION and any "; environment marker", without a comment or hashes after it.
_PINNED_REQUIREMENT = re.compile(r"[\w.-]+==[^\s;#\\]+(\s*;[^#\\]+)?")
_NEWEST_PYTHON_MINOR = 12  # TensorFlow's wheels trail new Python versions.


def pack(accelerator: str, user_files: Mapping[str, pathlib.Path]) -> bytes:
    """Returns a zip archive of the packages, the user's files, and the lists of what to install.

    Args:
        accelerator: The package extra whose dependencies the hosts need, such as "tpu".
        user_files: The config and its code, as `name_user_files` returns them.
    """
    files = {**package_files(), **user_files}
    if _is_checkout():
        requirements, pins = _checkout_dependencies(accelerator)
    else:
        requirements, pins = _installed_dependencies(accelerator)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, path in files.items():
            archive.writestr(name, path.read_bytes())
        archive.writestr("requirements.txt", "\n".join(requirements))
        archive.writestr("constraints.txt", "\n".join(pins))
        archive.writestr("python-version", f"3.{min(sys.version_info.minor, _NEWEST_PYTHON_MINOR)}")
    return buffer.getvalue()


def package_files() -> dict[str, pathlib.Path]:
    """Returns each file of the two packages that the hosts need, by its name in the archive."""
    folders = {name: ROOT / name for name in ("mmprompt_jax", "data_pipelines")}
    if _is_checkout():
        folders["mmprompt_jax/configs"] = ROOT / "configs"
    files = {}
    for name, folder in folders.items():
        for path in sorted(folder.rglob("*")):
            relative = path.relative_to(folder)
            is_needed = any(relative.match(pattern) for pattern in _PATTERNS_TO_SEND)
            is_hidden = any(part.startswith(".") for part in relative.parts)
            if is_needed and not is_hidden and path.is_file():
                files[f"{name}/{relative.as_posix()}"] = path
    return files


def name_user_files(
    config: pathlib.Path, code_files: Mapping[str, pathlib.Path]
) -> dict[str, pathlib.Path]:
    """Returns a config and then the code that it needs, by their names in the archive.

    A config that is one of the packages' files keeps its name, and any other goes into `config/`.
    Its code goes beside it, where it looks for its imports on a host.

    Args:
        config: The config's file.
        code_files: The files that it needs, by their import paths, such as "methods/mine.py".
    """
    packaged = package_files()
    config_name = f"config/{config.name}"
    for name, path in packaged.items():
        if path.samefile(config):
            config_name = name
            break
    folder = config_name.rpartition("/")[0]
    named = {config_name: config}
    for import_path, path in code_files.items():
        if import_path not in packaged:
            named[f"{folder}/{import_path}"] = path
    return named


def _is_checkout() -> bool:
    """Returns whether this code runs from a checkout. A wheel has its configs in the package."""
    return (ROOT / "pyproject.toml").exists() and not (ROOT / "mmprompt_jax" / "configs").exists()


def _checkout_dependencies(extra: str) -> tuple[list[str], list[str]]:
    """Returns the requirements in pyproject.toml, with an extra's, and requirements.txt's pins."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"].get(extra, [])
    lock_file = ROOT / "requirements.txt"
    lines = lock_file.read_text().splitlines() if lock_file.exists() else []
    pins = []
    for line in lines:
        # Only pins are taken, since the address of a package index may hold a password.
        if pin := _PINNED_REQUIREMENT.match(line):
            pins.append(pin[0].strip())
    return requirements, pins


def _installed_dependencies(extra: str) -> tuple[list[str], list[str]]:
    """Returns the installed wheel's requirements, with an extra's, and pins for them.

    Each is pinned to the version installed beside the wheel, so that a new slice gets the same.
    """
    installed = {}
    for distribution in importlib.metadata.distributions(path=[str(ROOT)]):
        if distribution.name:
            installed[re.sub(r"[_.]", "-", distribution.name.lower())] = distribution
    if "mmprompt-jax" not in installed:
        raise UserError(f"{ROOT} holds neither a checkout nor an installed mmprompt-jax.")

    requirements = []
    for line in installed["mmprompt-jax"].requires or []:
        extra_marker = re.search(r";\s*extra == ['\"](.+)['\"]$", line)
        if not extra_marker:
            requirements.append(line)
        elif extra_marker[1] == extra:
            requirements.append(line[: extra_marker.start()])

    required_names = {re.split(r"[^\w-]", line)[0] for line in requirements}
    pins = []
    for name in sorted(required_names & installed.keys()):
        public_version = installed[name].version.partition("+")[0]  # Without a local "+build".
        pins.append(f"{name}=={public_version}")
    return requirements, pins
