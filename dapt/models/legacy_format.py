"""The file format of torch before 1.6, which `torch.load(weights_only=True)` rejects.

A file is five pickles: a magic number, a version, system information, the saved object, and the
keys of its storages. Each storage follows, as a little-endian int64 length and the raw elements.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class ForbiddenGlobalError(pickle.UnpicklingError):
    """The file names a class or function that a dictionary of tensors does not need."""


class _StorageReference(NamedTuple):
    key: str
    offset: int


class _TensorReference(NamedTuple):
    storage: _StorageReference
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _RestrictedUnpickler(pickle.Unpickler):
    """Imports nothing, and gives the file no object that calls into torch."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="utf-8")  # For the strings of Python 2.
        self.storage_dtypes: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it gets, so each function is a new object.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _TensorReference(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in STORAGE_DTYPES:
                return STORAGE_DTYPES[name]
        raise ForbiddenGlobalError(f"{module}.{name}")

    def persistent_load(self, reference: Any) -> _StorageReference:
        _, dtype, key, _, _, view = reference
        self.storage_dtypes[key] = dtype
        return _StorageReference(key, view[1] if view else 0)


def load_legacy_file(path: Path) -> Any:
    """Return the saved object. If it is a dictionary, its tensors are on the CPU."""
    with path.open("rb") as file:
        if _RestrictedUnpickler(file).load() != MAGIC_NUMBER:
            raise ValueError("it has no torch header")
        for _ in ("version", "system information"):
            _RestrictedUnpickler(file).load()
        unpickler = _RestrictedUnpickler(file)
        saved = unpickler.load()
        storages = {
            key: _read_storage(file, unpickler.storage_dtypes[key], path.stat().st_size)
            for key in _RestrictedUnpickler(file).load()
        }
    if not isinstance(saved, dict):
        return saved
    return {name: _resolve_tensor(value, storages) for name, value in saved.items()}


def _read_storage(file: BinaryIO, dtype: torch.dtype, file_size: int) -> Tensor:
    byte_count = int.from_bytes(file.read(8), "little") * dtype.itemsize
    if not byte_count <= file_size - file.tell():
        raise EOFError("a tensor extends past the end of the file")
    storage = torch.empty(byte_count // dtype.itemsize, dtype=dtype)
    file.readinto(storage.view(torch.uint8).numpy())  # type: ignore[attr-defined]
    return storage


def _resolve_tensor(value: Any, storages: dict[str, Tensor]) -> Any:
    if not isinstance(value, _TensorReference):
        return value
    offset = value.storage.offset + value.offset
    return storages[value.storage.key].as_strided(value.shape, value.strides, offset)
