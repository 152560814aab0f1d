"""What every player is given. The peers' environments import this, so it needs only numpy."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench.peers import real_kv

PAGE_TOKENS = 16

LLAMA_8B, SMOLLM2, TINY = (32, 8, 128), (30, 3, 64), (1, 1, 16)


@dataclass(frozen=True)
class Work:
    """One prompt's bf16 KV."""

    model: tuple[int, int, int]  # Layers, KV heads, head width
    tokens: int
    disk: bool = False
    chunk: int = 256  # Tokens for each of a peer's keys: LMCache's default, and four times tierstore's

    @property
    def shape(self) -> tuple[int, ...]:
        layers, heads, width = self.model
        return layers, 2, self.tokens, heads, width

    @property
    def bytes(self) -> int:
        return 2 * math.prod(self.shape)

    @property
    def capacity(self) -> int:
        """Each store's memory: enough that none evicts."""
        return 3 * self.bytes // 2 + (256 << 20)

    def values(self) -> NDArray[np.uint16]:
        """The real KV. For another model's shape it is the same values, cut or repeated."""
        real = np.load(real_kv.FILE, mmap_mode="r")
        if self.model == SMOLLM2:
            return np.array(real[:, :, : self.tokens])
        return np.resize(real.ravel()[: self.bytes // 2], self.shape)

    def page_numbers(self) -> NDArray[np.int64]:
        """Where an engine has put each of the prompt's pages. Page 0 is vLLM's null page."""
        return 1 + np.random.default_rng(0).permutation(self.tokens // PAGE_TOKENS)

    def paged_shape(self) -> tuple[int, ...]:
        layers, heads, width = self.model
        return layers, 2, 1 + self.tokens // PAGE_TOKENS, PAGE_TOKENS, heads, width


def files_under(directory: Path) -> list[Path]:
    return [file for file in directory.rglob("*") if file.is_file()]
