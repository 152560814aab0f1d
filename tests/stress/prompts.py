"""Prompts whose every byte follows from their namespace and keys, so that any process can check any load."""

import hashlib
from itertools import accumulate

import numpy as np

from tierstore import Namespace, Segments

# A page, an odd size, and a record of two pieces. The last two differ only in their tenant.
NAMESPACES = [
    Namespace(model="stress", dtype="uint8", block_bytes=4096),
    Namespace(model="stress", dtype="float32", block_bytes=48_004),
    Namespace(model="stress", dtype="bfloat16", block_bytes=400_000),
    Namespace(model="stress", dtype="bfloat16", block_bytes=65_536, tenant="a"),
    Namespace(model="stress", dtype="bfloat16", block_bytes=65_536, tenant="b"),
]


class WrongBytes(AssertionError):
    pass


class Prompt:
    """A block for each step of a path. Keys are alike in every namespace, and the bytes are not.

    `generation` stands for the weights: it changes the bytes and not the keys, so a clear must come between two.
    """

    def __init__(self, namespace, path, generation=0):
        self.namespace, self.path, self._generation = namespace, list(path), generation
        self._keys = list(accumulate(path, lambda key, step: _digest(key, step), initial=b""))[1:]
        self.keys = b"".join(self._keys)
        self.tokens = len(self._keys) * namespace.block_tokens
        self.size = len(self._keys) * namespace.block_bytes

    def block(self, i):
        seed, size = _digest(self.namespace.id + self._keys[i], self._generation), self.namespace.block_bytes
        words = np.random.SFC64(int.from_bytes(seed[:8])).random_raw(-(-size // 8))
        if seed[8] % 4:  # Few exponents, as in real KV. The other blocks do not shrink, and are stored raw.
            words &= np.uint64(0x83FF_83FF_83FF_83FF)
        return words.view(np.uint8)[:size]

    def store(self, blocks, **options):
        data = np.stack([self.block(i) for i in range(len(self.path))])
        return blocks.store(self.keys, _segments(data), **options)

    def load(self, blocks):
        """Return the hit, or raise WrongBytes."""
        out = np.zeros((len(self.path), self.namespace.block_bytes), np.uint8)
        hit = blocks.load(self.keys, _segments(out))
        for i in range(hit.tokens // self.namespace.block_tokens):
            if wrong := np.count_nonzero(out[i] != self.block(i)):
                raise WrongBytes(f"{wrong:,} wrong bytes in block {i} of {self.path[:8]} in {self.namespace}: {hit}")
        assert sum(hit.tiers.values()) == hit.tokens, hit
        return hit


def _digest(before, number):
    return hashlib.sha256(before + str(number).encode()).digest()


def _segments(data):
    return Segments.of(data.ctypes.data + data.strides[0] * np.arange(len(data))[:, None], [0], data.shape[1])
