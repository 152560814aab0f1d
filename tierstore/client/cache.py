"""The upper level of the client: tokens and tensors."""

import math
from dataclasses import replace

import numpy as np
import torch

from tierstore.client.blocks import Blocks
from tierstore.client.results import Hit, NamedCache
from tierstore.control import Breakpoints, Control, Time
from tierstore.copy.segments import Segments
from tierstore.keys import BLOCK_TOKENS, KEY_BYTES, Tokens, block_keys, token_ids
from tierstore.layout import Layout

_MIN_RUN_BYTES = 64  # Shorter runs cost more to list than to pack first


class Cache:
    """One model's KV, for one tenant. Thread-safe. Counts round down to whole blocks of 64 tokens."""

    def __init__(self, blocks: Blocks, layout: Layout) -> None:
        self.blocks, self.layout = blocks, layout

    def store(
        self,
        tokens: Tokens,
        kv: torch.Tensor,
        *,
        start: int = 0,
        ttl: Time | None = None,
        breakpoints: Breakpoints = (),
        no_store: bool = False,
    ) -> Hit:
        """Store a prompt's KV, and return the prefix now held. A block that is held keeps its first bytes.

        With `start`, a multiple of 64, `kv` has only the positions from there on. The rest is as in `Control`.
        """
        ids, control = token_ids(tokens), Control.of(ttl, breakpoints, no_store)
        if not isinstance(start, int) or start % BLOCK_TOKENS or not 0 <= start <= len(ids):
            raise ValueError(f"start must be a multiple of {BLOCK_TOKENS} within the prompt, not {start!r}")
        count = len(ids) - start
        if self._check("kv", kv) != count:
            raise ValueError(f"kv has shape {list(kv.shape)}, but {count} tokens need {list(self.layout.shape(count))}")
        (keys, length), kv = self._keys(ids), kv.detach().resolve_neg()
        if not _has_long_runs(kv, self.layout):
            kv = kv.contiguous()
        segments = self._segments(kv, count // BLOCK_TOKENS)
        return self.blocks.store(keys, segments, start // BLOCK_TOKENS, control=control, prompt_tokens=length)

    def lookup(self, tokens: Tokens) -> Hit:
        """The longest cached prefix. Changes nothing."""
        keys, length = self._keys(tokens)
        return self.blocks.lookup(keys, prompt_tokens=length)

    def prefetch(self, tokens: Tokens) -> Hit:
        """As `lookup`, and start to move what is below DRAM into it."""
        keys, length = self._keys(tokens)
        return self.blocks.prefetch(keys, prompt_tokens=length)

    def load(
        self,
        tokens: Tokens,
        out: torch.Tensor | None = None,
        *,
        device: torch.device | str = "cpu",
        ttl: Time | None = None,
        breakpoints: Breakpoints = (),
    ) -> Hit:
        """Load the longest cached prefix into the first positions of `out`. What the rest holds is unspecified.

        Without `out`, `hit.kv` is a new tensor on `device`, of exactly `hit.tokens` positions.
        """
        (keys, length), dim, control = self._keys(tokens), self.layout.token_dim, Control.of(ttl, breakpoints)
        if out is None:
            hit = self.blocks.lookup(keys, prompt_tokens=length)
            kv = self._empty(hit.tokens, device)
            if hit.tokens or not hit.miss or hit.miss.reason != "unavailable":  # One timeout is enough.
                segments = self._segments(kv, hit.tokens // BLOCK_TOKENS)
                hit = self.blocks.load(keys, segments, control=control, prompt_tokens=length)
            return replace(hit, kv=kv.narrow(dim, 0, hit.tokens).contiguous())
        count = len(keys) // KEY_BYTES
        if self._check("out", out) < count * BLOCK_TOKENS:
            raise ValueError(f"out has room for {out.shape[dim]} tokens, but {count * BLOCK_TOKENS} could hit")
        if _overlaps_itself(out) or out.is_neg():
            raise ValueError("out is an expanded, overlapping or negated view: pass a tensor with memory of its own")
        kv = out if _has_long_runs(out, self.layout) else self._empty(count * BLOCK_TOKENS, out.device)
        hit = self.blocks.load(keys, self._segments(kv, count), control=control, prompt_tokens=length)
        if kv is not out:
            with torch.inference_mode():
                out.narrow(dim, 0, hit.tokens).copy_(kv.narrow(dim, 0, hit.tokens))
        return replace(hit, kv=out)

    def touch(self, tokens: Tokens, *, ttl: Time | None = None, breakpoints: Breakpoints = ()) -> Hit:
        """Restart the idle time of the longest cached prefix."""
        keys, length = self._keys(tokens)
        return self.blocks.touch(keys, control=Control.of(ttl, breakpoints), prompt_tokens=length)

    def keep_warm(self, tokens: Tokens, duration: Time) -> Hit:
        """Have the daemon use the longest cached prefix at half of its shortest ttl, for so long. 0 stops that."""
        keys, length = self._keys(tokens)
        return self.blocks.keep_warm(keys, duration, prompt_tokens=length)

    def create_named(self, name: str, tokens: Tokens, ttl: Time) -> NamedCache:
        """Keep a prefix that is held until the name expires, across restarts, or raise ValueError or Unavailable."""
        keys, length = self._keys(tokens)
        return self.blocks.create_named(name, keys, ttl, prompt_tokens=length)

    def evict(self, tokens: Tokens, tier: str | None = None) -> Hit:
        """Remove a prompt's blocks from "hbm", "dram", "disk" or all, and return the tokens removed."""
        return self.blocks.evict(self._keys(tokens)[0], tier)

    def clear(self) -> Hit:
        """Remove all of this cache from every tier, durably, or raise Unavailable."""
        return self.blocks.clear()

    def _keys(self, tokens: Tokens) -> tuple[bytes, int]:
        """With the prompt's length."""
        return block_keys(self.blocks.namespace, tokens), len(tokens)

    def _check(self, name: str, kv: torch.Tensor) -> int:
        """Return the tensor's length in tokens."""
        layout = self.layout
        if not isinstance(kv, torch.Tensor):
            raise ValueError(f"{name} must be a torch.Tensor, not {type(kv).__name__}")
        if kv.layout != torch.strided or kv.is_nested or kv.device.type not in ("cpu", "cuda"):
            raise ValueError(f"{name} must be a dense CPU or CUDA tensor, not {kv.layout} on {kv.device}")
        if kv.dtype != layout.dtype:
            raise ValueError(f"{name} has dtype {kv.dtype}, but the layout has {layout.dtype}")
        if kv.ndim != len(layout.shape(0)) or kv.shape != layout.shape(kv.shape[layout.token_dim]):
            wanted = ", ".join(str(size or "tokens") for size in layout.shape(0))
            raise ValueError(f"{name} has shape {list(kv.shape)}, but the layout needs [{wanted}]")
        if kv.numel() and not kv.data_ptr():
            raise ValueError(f"{name} is a {type(kv).__name__} with no memory of its own")
        return kv.shape[layout.token_dim]

    def _empty(self, tokens: int, device: torch.device | str) -> torch.Tensor:
        shape, dtype = self.layout.shape(tokens), self.layout.dtype
        if not tokens or torch.device(device).type != "cpu":
            kv = torch.empty(shape, dtype=dtype, device=device)
            self._check("the result", kv)
            return kv
        # numpy asks for huge pages, which are several times quicker to touch first than torch's small ones.
        return torch.from_numpy(np.empty(tokens * self.layout.token_bytes, np.uint8)).view(dtype).view(shape)

    def _segments(self, kv: torch.Tensor, blocks: int) -> Segments:
        """The first blocks of a tensor, once the work queued on its stream has ended."""
        if kv.is_cuda:
            torch.cuda.current_stream(kv.device).synchronize()
        run, outer = _runs(kv, self.layout)
        offsets = np.zeros(1, np.int64)
        for size, stride in outer:
            offsets = (offsets[:, None] + np.arange(size) * stride).ravel()
        step = BLOCK_TOKENS * kv.stride(self.layout.token_dim) * kv.element_size()
        pages = kv.data_ptr() + step * np.arange(blocks)[:, None]
        return Segments(pages, offsets, np.full(len(offsets), run), kv.device.index if kv.is_cuda else None)


def _runs(kv: torch.Tensor, layout: Layout) -> tuple[int, list[tuple[int, int]]]:
    """One block of a tensor as runs of contiguous bytes: their length, and each outer dimension's size and stride."""
    run = kv.element_size()
    outer = [(size, stride * run) for size, stride in zip(layout.shape(BLOCK_TOKENS), kv.stride(), strict=True)]
    while outer and (outer[-1][0] == 1 or outer[-1][1] == run):
        run *= outer.pop()[0]
    return run, outer


def _has_long_runs(kv: torch.Tensor, layout: Layout) -> bool:
    return _runs(kv, layout)[0] >= _MIN_RUN_BYTES


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return math.prod(tensor.shape) > 0
        reach += stride * (size - 1)
    return False
