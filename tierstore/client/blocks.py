"""The lower level of the client: the caller's own block keys, and lists of memory segments."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tierstore.client.connection import Connection
from tierstore.copy import cpu
from tierstore.copy.segments import Segments
from tierstore.keys import TIERS, Namespace, count_keys
from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire.messages import namespace_message

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Hit:
    """The result of a call. `tiers` says where the tokens were when a lookup, load or touch began."""

    tokens: int
    tiers: dict[str, int] = field(default_factory=dict)
    kv: "torch.Tensor | None" = field(default=None, repr=False, compare=False)


class Blocks:
    """One namespace's blocks. Thread-safe.

    `keys` has 32 bytes for each block of a prompt, and each key must stand for the whole prefix up to its block's end.
    A call with `start` begins at that block, and so do its `segments`. On a GPU, the work that writes or reads the
    segments must have ended. If the daemon is away, every call but `clear` returns zero tokens.
    """

    def __init__(self, connection: Connection, namespace: Namespace) -> None:
        self.namespace, self._connection = namespace, connection
        self._message = namespace_message(namespace)
        self._tiers = ["dram"]
        self._hit(pb.Result())
        cpu.warm()

    def lookup(self, keys: bytes, start: int = 0) -> Hit:
        """The run of held blocks from `start`. Changes nothing."""
        return self._ask("lookup", self._prefix(keys, start))

    def prefetch(self, keys: bytes, start: int = 0) -> Hit:
        """As `lookup`, and start to move what is only on disk into DRAM."""
        return self._ask("prefetch", self._prefix(keys, start))

    def touch(self, keys: bytes) -> Hit:
        """Restart the idle time of the held prefix."""
        return self._ask("touch", self._prefix(keys, 0))

    def load(self, keys: bytes, segments: Segments, start: int = 0) -> Hit:
        """Fill segments with the run of held blocks from `start`, as far as there are segments."""
        self._check(segments)
        request = pb.LoadRequest(
            prefix=self._prefix(keys, start), wait_seconds=self._connection.wait_seconds, max_blocks=len(segments)
        )
        return self._hit(self._connection.attempt(lambda link: link.load(request, segments)))

    def store(self, keys: bytes, segments: Segments, start: int = 0, *, wait: bool = True) -> Hit:
        """Store the blocks from `start`, and return the prefix now held, from block 0.

        Without `wait`, keep only what DRAM has room for at once.
        """
        self._check(segments)
        prefix = self._prefix(keys, start)
        if len(segments) != count_keys(keys) - start:
            raise ValueError(f"there are segments for {len(segments)} blocks, and keys for {count_keys(keys) - start}")
        request = pb.StoreRequest(prefix=prefix, no_wait=not wait, wait_seconds=self._connection.wait_seconds)
        result = self._connection.attempt(lambda link: link.store(request, segments))
        return Hit(result.tokens if result else 0)

    def evict(self, keys: bytes, tier: str | None = None, start: int = 0) -> Hit:
        """Remove blocks from one tier, or from all, and return the tokens removed."""
        if tier is not None and tier not in TIERS:
            raise ValueError(f"tier {tier!r} is not one of {', '.join(TIERS)}")
        request = pb.EvictRequest(
            prefix=self._prefix(keys, start), tier=tier, wait_seconds=self._connection.wait_seconds
        )
        result = self._connection.attempt(lambda link: link.call("evict", request))
        return Hit(result.tokens if result else 0)

    def clear(self) -> Hit:
        """Remove the namespace from every tier, durably, or raise Unavailable."""
        return Hit(self._connection.require(lambda link: link.call("clear", self._message)).tokens)

    def _ask(self, name: str, prefix: pb.Prefix) -> Hit:
        return self._hit(self._connection.attempt(lambda link: link.call(name, prefix)))

    def _prefix(self, keys: bytes, start: int) -> pb.Prefix:
        count_keys(keys, start)
        return pb.Prefix(namespace=self._message, keys=keys, start=start)

    def _check(self, segments: Segments) -> None:
        if segments.block_bytes != self.namespace.block_bytes:
            raise ValueError(
                f"segments have {segments.block_bytes:,} bytes a block, not {self.namespace.block_bytes:,}"
            )

    def _hit(self, result: pb.Result | None) -> Hit:
        if link := self._connection.current:
            self._tiers = list(link.hello.tiers)
        result = result or pb.Result()
        names = result.tiers or self._tiers
        return Hit(result.tokens, {name: result.tiers.get(name, 0) for name in TIERS if name in names})
