"""A program's own shared memory, and tritonclient's tensors inside and outside it."""

import mmap
import os
import secrets
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tritonclient.grpc import InferInput, InferRequestedOutput
from tritonclient.utils import np_to_triton_dtype

from api.tensors import as_array, encode
from support.paths import SHM

PAGE = mmap.PAGESIZE
MIB = 1 << 20


def describe(name, values):
    array = as_array(values)
    return InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))


def inline(name, values):
    return describe(name, values).set_data_from_numpy(as_array(values))


def shared(name, values, region_name, offset=0, byte_size=None):
    """An input of the type and shape of `values`, said to lie in a region. Nothing is written."""
    size = len(encode(values)) if byte_size is None else byte_size
    return describe(name, values).set_shared_memory(region_name, size, offset)


def room(name, region_name, offset, byte_size):
    output = InferRequestedOutput(name)
    output.set_shared_memory(region_name, byte_size, offset)
    return output


class File(NamedTuple):
    path: Path

    @property
    def key(self):
        return f"/{self.path.name}"

    @property
    def size(self):
        return self.path.stat().st_size

    def create(self, size=PAGE, *, uid=-1, mode=0o600):
        self.path.touch(exist_ok=False)
        os.truncate(self.path, size)
        os.chown(self.path, uid, uid)
        self.path.chmod(mode)
        return self

    def replace(self):
        """Puts another file under the same key, as a program does that starts afresh."""
        size = self.size
        self.path.unlink()
        self.create(size)

    def write(self, offset, data):
        with self.path.open("r+b") as file:
            os.pwrite(file.fileno(), data, offset)

    def read(self, offset, size):
        with self.path.open("rb") as file:
            return os.pread(file.fileno(), size, offset)


class Files:
    """Names files in /dev/shm. After `clear`, the same names come again in the same order."""

    def __init__(self):
        self._prefix = f"dropin-{secrets.token_hex(6)}-"
        self._count = 0

    def name(self):
        """A file that does not exist yet."""
        self._count += 1
        return File(SHM / f"{self._prefix}{self._count}")

    def create(self, *args, **options):
        return self.name().create(*args, **options)

    def clear(self):
        for path in SHM.glob(f"{self._prefix}*"):
            if path.is_dir() and not path.is_symlink():
                path.rmdir()
            else:
                path.unlink()
        self._count = 0


class Region(NamedTuple):
    """A registered name. A request made by `io` has four INT32 at `offset`, and four 64 later."""

    name: str
    file: File
    start: int = 0

    def put(self, tensor, values, offset=0):
        self.file.write(self.start + offset, encode(values))
        return shared(tensor, values, self.name, offset)

    def room(self, tensor, offset, byte_size):
        return room(tensor, self.name, offset, byte_size)

    def holds(self, values, offset=0):
        expected = encode(values)
        return self.file.read(self.start + offset, len(expected)) == expected

    def ints(self, offset, count):
        return np.frombuffer(self.file.read(self.start + offset, 4 * count), np.int32).tolist()

    def io(self, value, offset=0):
        return {
            "inputs": [self.put("INPUT0", [value] * 4, offset)],
            "outputs": [self.room("OUTPUT0", offset + 64, 16)],
        }

    def holds_output(self, value, offset=0):
        return self.holds([value] * 4, offset + 64)
