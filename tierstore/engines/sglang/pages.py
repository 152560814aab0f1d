"""Where the pages of one of SGLang's host pools are in memory. A page is stored as one block, of opaque bytes."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tierstore.copy.segments import Segments

# By name and not by base class, because a subclass may keep part of a page where its base does not look.
_POOLS = {
    "AsymmetricMHATokenToKVPoolHost",
    "DSAIndexerPoolHost",
    "MHATokenToKVPoolHost",
    "MLATokenToKVPoolHost",
    "MambaPoolHost",
}
_SHAPE = ("layout", "storage_format_tag", "dtype", "start_layer", "end_layer", "layer_num", "head_num", "head_dim")


class Pages:
    """A page is a few runs of bytes, and each run moves by its own fixed stride from one page to the next.

    The pool is asked for three pages at the start. Asking it for every batch would take a Python step for each run.
    """

    def __init__(self, pool: Any) -> None:
        kind = type(pool).__name__
        if kind not in _POOLS:
            raise ValueError(f"tierstore cannot store the host pool {kind}: use another HiCache storage back end")
        if getattr(pool, "_is_dummy", False) or getattr(pool, "_layer_shard_enabled", False):
            raise ValueError("tierstore needs whole MLA pages on every rank: turn off MLA host dedup and layer split")
        self._pool = pool  # Keeps the memory alive
        self.tokens: int = pool.page_size
        self._count = pool.size // self.tokens
        starts, lengths = self._runs(0)
        strides = self._runs(min(1, self._count - 1))[0] - starts
        self.bytes = int(lengths.sum())
        regular = np.array_equal(self._runs(self._count - 1)[0], starts + (self._count - 1) * strides)
        if not regular or self.bytes != pool.size_per_token * self.tokens:
            raise ValueError(
                f"{kind} does not say where all of a page is in the {pool.layout} layout: "
                "choose another --hicache-mem-layout"
            )
        self.layout = " ".join([kind, *(str(getattr(pool, name, None)) for name in _SHAPE)])

        if (strides == strides[0]).all():
            self._starts, self._strides = starts[:1], strides[:1]
            self._offsets, self._lengths = starts - starts[0], lengths
        else:  # Segments have the same offsets for every address, so cut the runs into equal pieces.
            piece = np.gcd.reduce(lengths)
            self._starts = np.concatenate([np.arange(a, a + n, piece) for a, n in zip(starts, lengths, strict=True)])
            self._strides = np.repeat(strides, lengths // piece)
            self._offsets, self._lengths = np.zeros(1, np.int64), np.array([piece])

    def _runs(self, page: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        try:
            meta = self._pool.get_page_buffer_meta(torch.arange(page * self.tokens, (page + 1) * self.tokens))
        except (NotImplementedError, ValueError) as error:
            raise ValueError(f"tierstore cannot copy from {type(self._pool).__name__}: {error}") from None
        starts, lengths = (np.array(part, np.int64).ravel() for part in meta)
        return starts[lengths > 0], lengths[lengths > 0]

    def segments(self, indices: torch.Tensor, count: int) -> Segments:
        """Of `count` pages, given the pool's index of each of their tokens. The copy trusts these addresses."""
        pages, within = np.divmod(indices.cpu().numpy()[:: self.tokens].astype(np.int64), self.tokens)
        if len(indices) != count * self.tokens or within.any() or ((pages < 0) | (pages >= self._count)).any():
            raise ValueError(f"{len(indices)} host indices are not {count} whole pages of the pool")
        return Segments(self._starts + pages[:, None] * self._strides, self._offsets, self._lengths)
