"""Reads a safetensors file into NumPy arrays, bfloat16 included, from a disk or a bucket."""

import math

import numpy as np
import safetensors
from etils import epath

from data_pipelines.errors import UserError
from data_pipelines.formats import files
from data_pipelines.formats.dtypes import dtype_named

_DTYPES = {
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def load(path: epath.Path) -> dict[str, np.ndarray]:
    """Returns a file's tensors by name, without those that hold no numbers, such as masks."""
    try:
        entries = safetensors.deserialize(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise _damaged(path, error) from error
    return {
        name: np.ndarray(entry["shape"], dtype_named(_DTYPES[entry["dtype"]]), entry["data"])
        for name, entry in entries
        if entry["dtype"] in _DTYPES
    }


def load_lazily(path: epath.Path) -> dict[str, np.ndarray]:
    """Returns what `load` does, but reads from a local file only the tensors that are used.

    They are read-only views of the file, which must not change while any of them is alive.
    """
    if not files.is_local(path):
        return load(path)
    try:
        return {name: array for name, array in map_file(path).items() if array.dtype != bool}
    except safetensors.SafetensorError as error:
        raise _damaged(path, error) from error
    except KeyError:  # It has a tensor of a type that we neither use nor know the size of.
        return load(path)


def map_file(path: epath.Path) -> dict[str, np.ndarray]:
    """Returns a local file's tensors as views of its mapped bytes. The library would copy them."""
    file = safetensors.safe_open(path, "numpy")
    content = np.asarray(np.memmap(path, mode="r"))
    tensors = {}
    end = len(content)  # The format lays the tensors without gaps, up to the end of the file.
    for name in reversed(file.offset_keys()):
        stored = file.get_slice(name)
        dtype = dtype_named("bool" if stored.get_dtype() == "BOOL" else _DTYPES[stored.get_dtype()])
        start = end - math.prod(stored.get_shape()) * dtype.itemsize
        tensors[name] = content[start:end].view(dtype).reshape(stored.get_shape())
        end = start
    return tensors


def _damaged(path: epath.Path, error: Exception) -> UserError:
    """Returns the error for a file that the library refuses."""
    return UserError(f"{path} is damaged, or is not a safetensors file ({error}).")
