"""What the client's calls return."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire.messages import as_dict

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Usage:
    """A prompt's tokens, in three parts that add up to all of them."""

    read: int = 0
    written: int = 0
    uncached: int = 0

    def as_provider(self, provider: str) -> dict[str, Any]:
        """The prompt's share of the usage object of "anthropic", "openai", "gemini", "deepseek" or "qwen"."""
        read, written, total = self.read, self.written, self.read + self.written + self.uncached
        shapes: dict[str, dict[str, Any]] = {
            "anthropic": {
                "input_tokens": self.uncached,
                "cache_read_input_tokens": read,
                "cache_creation_input_tokens": written,
            },
            "openai": {"prompt_tokens": total, "prompt_tokens_details": {"cached_tokens": read}},
            "gemini": {"prompt_token_count": total, "cached_content_token_count": read},
            "deepseek": {
                "prompt_tokens": total,
                "prompt_cache_hit_tokens": read,
                "prompt_cache_miss_tokens": total - read,
            },
            "qwen": {
                "prompt_tokens": total,
                "prompt_tokens_details": {"cached_tokens": read, "cache_creation_input_tokens": written},
            },
        }
        if provider not in shapes:
            raise ValueError(f"provider {provider!r} is not one of {', '.join(shapes)}")
        return shapes[provider]


@dataclass(frozen=True)
class Miss:
    """As the message of that name."""

    reason: str
    block: int = 0
    idle_seconds: float = 0


@dataclass(frozen=True)
class Hit:
    """The result of a call. `tiers` says where the tokens were when a lookup, load or touch began."""

    tokens: int
    tiers: dict[str, int] = field(default_factory=dict)
    kv: "torch.Tensor | None" = field(default=None, repr=False, compare=False)
    usage: Usage = field(default=Usage(), compare=False)
    miss: Miss | None = field(default=None, compare=False)  # Why no more hit; None if all that could hit did


@dataclass(frozen=True)
class NamedCache:
    """As the message of that name."""

    name: str
    tenant: str
    model: str
    tokens: int
    bytes: int
    expires_in_seconds: float


def named_caches(reply: pb.NamedReply) -> list[NamedCache]:
    return [NamedCache(**as_dict(cache)) for cache in reply.caches]


@dataclass(frozen=True)
class Flushed:
    dropped: int  # Tokens that did not reach the disk, since this client's last flush or else the daemon's start
