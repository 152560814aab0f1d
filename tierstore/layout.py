"""The shape of a model's KV."""

import math
from dataclasses import dataclass

import torch

from tierstore.keys import BLOCK_TOKENS, ITEM_BYTES


@dataclass(frozen=True)
class Layout:
    """KV of shape [layers, 2, tokens, kv_heads, head_dim], for MHA and GQA. For MLA, see `Layout.mla`."""

    layers: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    latent: bool = False

    def __post_init__(self) -> None:
        width = "latent_dim" if self.latent else "head_dim"
        for name, value in {"layers": self.layers, "kv_heads": self.kv_heads, width: self.head_dim}.items():
            if not isinstance(value, int) or isinstance(value, bool) or value < 1:
                raise ValueError(f"{name} must be a positive integer, not {value!r}")
        if not isinstance(self.dtype, torch.dtype) or self.dtype_name not in ITEM_BYTES:
            raise ValueError(f"dtype must be one of torch.{', torch.'.join(ITEM_BYTES)}, not {self.dtype!r}")

    @classmethod
    def mla(cls, layers: int, latent_dim: int, dtype: torch.dtype) -> "Layout":
        """KV of shape [layers, tokens, latent_dim], for multi-head latent attention."""
        return cls(layers, 1, latent_dim, dtype, latent=True)

    def shape(self, tokens: int) -> tuple[int, ...]:
        """The shape of the KV of this many tokens."""
        if self.latent:
            return (self.layers, tokens, self.head_dim)
        return (self.layers, 2, tokens, self.kv_heads, self.head_dim)

    @property
    def token_dim(self) -> int:
        return 1 if self.latent else 2

    @property
    def token_bytes(self) -> int:
        return math.prod(self.shape(1)) * self.dtype.itemsize

    @property
    def block_bytes(self) -> int:
        return self.token_bytes * BLOCK_TOKENS

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def name(self) -> str:
        """The namespace's `layout` field."""
        if self.latent:
            return f"mla:{self.layers}:{self.head_dim}"
        return f"kv:{self.layers}:{self.kv_heads}:{self.head_dim}"
