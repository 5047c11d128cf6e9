"""Reads files written by `torch.save` into NumPy arrays, without torch and without running code."""

import io
import math
import zipfile
from typing import Any

import numpy as np
from etils import epath

from data_pipelines.formats.dtypes import dtype_named
from data_pipelines.formats.plain_pickle import (
    DATA_BUILDERS,
    Builders,
    Placeholder,
    load_plain_pickle,
    reading,
    unpickle,
)

__all__ = ["Placeholder", "load", "load_plain_pickle"]

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
# torch stores its archives uncompressed; this leaves room for one that was zipped again.
_MAX_COMPRESSION = 100
# `Tensor.expand` repeats stored values. Past this size, a copy would be a huge allocation.
_MAX_EXPANDED_SIZE = 2**24

_STORAGE_DTYPES = {
    "torch.BoolStorage": "bool",
    "torch.ByteStorage": "uint8",
    "torch.CharStorage": "int8",
    "torch.ShortStorage": "int16",
    "torch.IntStorage": "int32",
    "torch.LongStorage": "int64",
    "torch.BFloat16Storage": "bfloat16",
    "torch.HalfStorage": "float16",
    "torch.FloatStorage": "float32",
    "torch.DoubleStorage": "float64",
    "torch.ComplexFloatStorage": "complex64",
    "torch.ComplexDoubleStorage": "complex128",
    "torch.storage.UntypedStorage": "uint8",
}


def _tensor(
    storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any
) -> np.ndarray:
    """Builds a tensor as a view of its storage, and refuses one that would reach beyond it."""
    if not isinstance(shape, tuple) or not isinstance(strides, tuple) or len(shape) > 64:
        raise ValueError("a tensor has no valid shape")
    if not all(
        isinstance(count, int) and 0 <= count < 2**63 for count in (offset, *shape, *strides)
    ):
        raise ValueError("a tensor's offset, shape or strides are not counts")
    if 0 in shape:
        return np.empty(shape, storage.dtype)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if last >= storage.size or math.prod(shape) > max(storage.size, _MAX_EXPANDED_SIZE):
        raise ValueError(f"a tensor of shape {shape} exceeds its {storage.size} stored values")
    byte_strides = [stride * storage.itemsize for stride in strides]
    return np.ndarray(shape, storage.dtype, storage, offset * storage.itemsize, byte_strides)


def _first(value: Any, *_: Any) -> Any:
    """Returns its first argument, so that a `Parameter` is read as the tensor that it wraps."""
    return value


_DICT_CLASSES = (
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning.pytorch.utilities.parsing.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
    "sacred.config.custom_containers.DogmaticDict",
    "sacred.config.custom_containers.ReadOnlyDict",
)
_LIST_CLASSES = (
    "sacred.config.custom_containers.DogmaticList",
    "sacred.config.custom_containers.ReadOnlyList",
    "torch.Size",
)
_BUILDERS: Builders = {
    **DATA_BUILDERS,
    **dict.fromkeys(_DICT_CLASSES, DATA_BUILDERS["builtins.dict"]),
    **dict.fromkeys(_LIST_CLASSES, DATA_BUILDERS["builtins.list"]),
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch.device": _first,
}


class _Storages:
    """Holds the flat arrays that tensors view: made as the pickle names them, and filled later."""

    def __init__(self, bytes_available: int):
        self.arrays: dict[str, np.ndarray] = {}
        self.bytes_available = bytes_available

    def declare(self, reference: tuple[Any, ...]) -> Any:
        """Returns the still empty array for a storage that the pickle refers to."""
        if reference[0] == "module":  # The class of a whole pickled model, refused when called.
            return reference[1]
        _, storage_class, key, _device, size, *view = reference
        if not isinstance(key, str) or not isinstance(size, int) or any(view):
            raise ValueError("a storage is not described as torch describes it")
        if storage_class.name not in _STORAGE_DTYPES:
            raise ValueError(f"tensors of {storage_class.name} are not supported")
        if key not in self.arrays:
            dtype = dtype_named(_STORAGE_DTYPES[storage_class.name])
            self.bytes_available -= size * dtype.itemsize
            if self.bytes_available < 0:
                raise ValueError("its tensors need more bytes than it holds")
            self.arrays[key] = np.empty(size, dtype)
        return self.arrays[key]

    def fill(self, key: str, data: bytes) -> None:
        """Copies a storage's bytes into its array, which is then no longer waiting for them."""
        array = self.arrays.pop(key)
        if len(data) != array.nbytes:
            raise ValueError(f"storage {key} has {len(data)} bytes in place of {array.nbytes}")
        array.view(np.uint8)[:] = np.frombuffer(data, np.uint8)


def _load_zip(data: bytes) -> Any:
    """Reads the format of torch since 1.6: a zip archive with a pickle and a file per storage."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        unpacked_size = sum(member.file_size for member in archive.infolist())
        if unpacked_size > _MAX_COMPRESSION * len(data):
            raise ValueError("it claims far more bytes than it holds")
        folder = archive.namelist()[0].partition("/")[0]

        def read(name: str) -> bytes:
            member = archive.getinfo(f"{folder}/{name}")
            with archive.open(member) as file:
                return file.read(member.file_size + 1)

        if f"{folder}/byteorder" in archive.namelist() and read("byteorder") != b"little":
            raise ValueError("only little-endian files are supported")
        storages = _Storages(unpacked_size)
        content = unpickle(io.BytesIO(read("data.pkl")), _BUILDERS, storages.declare)
        for key in list(storages.arrays):
            storages.fill(key, read(f"data/{key}"))
    return content


def _load_legacy(data: bytes) -> Any:
    """Reads the format of torch before 1.6: five pickles, then each storage after its size."""
    stream = io.BytesIO(data)
    magic = unpickle(stream)
    if not isinstance(magic, int) or magic != _LEGACY_MAGIC:
        raise ValueError("it does not start as torch's files do")
    _version = unpickle(stream)
    _system = unpickle(stream)
    storages = _Storages(len(data))
    content = unpickle(stream, _BUILDERS, storages.declare)
    keys = unpickle(stream)
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise ValueError("its list of storages is unreadable")
    for key in keys:
        array = storages.arrays[key]
        if int.from_bytes(stream.read(8), "little") != array.size:
            raise ValueError(f"storage {key} has the wrong size")
        storages.fill(key, stream.read(array.nbytes))
    if storages.arrays:
        raise ValueError("some tensors have no stored values")
    return content


def load(path: epath.PathLike) -> Any:
    """Returns what `torch.save` wrote, as plain dicts and lists with NumPy arrays for tensors.

    Tensors that shared memory still do. A class that the file only names, as Lightning names its
    callbacks, becomes a `Placeholder`.

    Raises:
        UserError: The file is damaged, or loading it would call something other than the known
            builders of containers and arrays.
    """
    with reading(path, "PyTorch file") as data:
        return _load_zip(data) if data.startswith(b"PK") else _load_legacy(data)
