"""Hands out the parts of a mapping, each once."""

import mmap

from api.client import KIB, MIB

SIZE = 4 * MIB
ROOM = 8 * KIB
"""For one output. It is more than any generated model returns."""
ALIGNMENT = 64


class Memory:
    def __init__(self, mapping: mmap.mmap) -> None:
        self.mapping = mapping
        self._used = 0

    def reserve(self, size: int = ROOM) -> int:
        offset = self._used
        self._used += size + -size % ALIGNMENT
        assert self._used <= SIZE
        return offset

    def put(self, data: bytes) -> int:
        offset = self.reserve(len(data))
        self.mapping[offset : offset + len(data)] = data
        return offset

    def get(self, offset: int, size: int) -> bytes:
        return self.mapping[offset : offset + size]
