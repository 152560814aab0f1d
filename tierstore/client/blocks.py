"""The lower level of the client: the caller's own block keys, and lists of memory segments."""

from tierstore import hashing
from tierstore.client.connection import Connection
from tierstore.client.results import Hit, Miss, NamedCache, Usage, named_caches
from tierstore.control import NO_CONTROL, Control, Time
from tierstore.copy import cpu
from tierstore.copy.segments import Segments
from tierstore.keys import KEY_BYTES, TIERS, Namespace, count_keys
from tierstore.times import parse_seconds
from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire.messages import control_message, namespace_message


class Blocks:
    """One namespace's blocks. Thread-safe.

    `keys` has 32 bytes for each block of a prompt, and each key must stand for the whole prefix up to its block's end.
    A call with `start` begins at that block, and so do its `segments`. On a GPU, the work that writes or reads the
    segments must have ended. If the daemon is away, every call but `clear` and `create_named` returns zero tokens.

    `prompt_tokens` is the prompt's length, given only if `keys` are those of all its whole blocks. Then the operator's
    minimum and step apply, and `load` or `announce` counts it as a request.
    """

    def __init__(self, connection: Connection, namespace: Namespace) -> None:
        self.namespace, self._connection = namespace, connection
        self._message = namespace_message(namespace)
        self._tiers = ["dram"]
        self._hit(pb.Prefix(), pb.Result())
        cpu.warm()
        hashing.warm()

    def lookup(self, keys: bytes, start: int = 0, *, prompt_tokens: int = 0) -> Hit:
        """The run of held blocks from `start`. Changes nothing."""
        return self._ask("lookup", self._prefix(keys, start, NO_CONTROL, prompt_tokens))

    def announce(self, keys: bytes, start: int = 0, *, prompt_tokens: int) -> Hit:
        """As `lookup`, and count the request and its miss: for a caller that then loads only what it has found."""
        return self._ask("announce", self._prefix(keys, start, NO_CONTROL, prompt_tokens))

    def prefetch(self, keys: bytes, start: int = 0, *, prompt_tokens: int = 0) -> Hit:
        """As `lookup`, and start to move what is below DRAM into it."""
        return self._ask("prefetch", self._prefix(keys, start, NO_CONTROL, prompt_tokens))

    def touch(self, keys: bytes, *, control: Control = NO_CONTROL, prompt_tokens: int = 0) -> Hit:
        """Restart the idle time of the held prefix."""
        return self._ask("touch", self._prefix(keys, 0, control, prompt_tokens))

    def keep_warm(self, keys: bytes, duration: Time, start: int = 0, *, prompt_tokens: int = 0) -> Hit:
        """Have the daemon use the held run at half of its shortest ttl, for so long. 0 stops that."""
        prefix = self._prefix(keys, start, NO_CONTROL, prompt_tokens)
        request = pb.KeepWarmRequest(prefix=prefix, seconds=0 if duration == 0 else parse_seconds(duration))
        return self._hit(prefix, self._connection.attempt(lambda link: link.call("keep_warm", request)))

    def load(
        self, keys: bytes, segments: Segments, start: int = 0, *, control: Control = NO_CONTROL, prompt_tokens: int = 0
    ) -> Hit:
        """Fill segments with the run of held blocks from `start`, as far as there are segments."""
        self._check(segments)
        prefix = self._prefix(keys, start, control, prompt_tokens)
        request = pb.LoadRequest(prefix=prefix, wait_seconds=self._connection.wait_seconds, max_blocks=len(segments))
        return self._hit(prefix, self._connection.attempt(lambda link: link.load(request, segments)))

    def store(
        self,
        keys: bytes,
        segments: Segments,
        start: int = 0,
        *,
        wait: bool = True,
        control: Control = NO_CONTROL,
        prompt_tokens: int = 0,
    ) -> Hit:
        """Store the blocks from `start`, and return the prefix now held, from block 0.

        Without `wait`, keep only what DRAM has room for at once.
        """
        self._check(segments)
        prefix = self._prefix(keys, start, control, prompt_tokens)
        if len(segments) != count_keys(keys) - start:
            raise ValueError(f"there are segments for {len(segments)} blocks, and keys for {count_keys(keys) - start}")
        request = pb.StoreRequest(prefix=prefix, no_wait=not wait, wait_seconds=self._connection.wait_seconds)
        result = self._connection.attempt(lambda link: link.store(request, segments)) or pb.Result()
        held, written = result.tokens, result.written_tokens
        return Hit(held, usage=Usage(held - written, written, self._length(prefix) - held))

    def create_named(self, name: str, keys: bytes, ttl: Time, start: int = 0, *, prompt_tokens: int = 0) -> NamedCache:
        """Keep blocks that are held until the name expires, or raise ValueError or Unavailable."""
        if not isinstance(name, str):
            raise ValueError(f"a name must be a string, not {type(name).__name__}")
        request = pb.CreateNamedRequest(
            prefix=self._prefix(keys, start, NO_CONTROL, prompt_tokens),
            name=name,
            ttl_seconds=parse_seconds(ttl),
            wait_seconds=self._connection.wait_seconds,
        )
        while (reply := self._connection.require(lambda link: link.call("create_named", request))).pending:
            pass
        return named_caches(reply)[0]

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
        return self._hit(prefix, self._connection.attempt(lambda link: link.call(name, prefix)))

    def _prefix(self, keys: bytes, start: int, control: Control = NO_CONTROL, tokens: int = 0) -> pb.Prefix:
        count_keys(keys, start)
        asked = control_message(control)
        return pb.Prefix(namespace=self._message, keys=keys, start=start, control=asked, prompt_tokens=tokens)

    def _length(self, prefix: pb.Prefix) -> int:
        return prefix.prompt_tokens or len(prefix.keys) // KEY_BYTES * self.namespace.block_tokens

    def _check(self, segments: Segments) -> None:
        if segments.block_bytes != self.namespace.block_bytes:
            raise ValueError(
                f"segments have {segments.block_bytes:,} bytes a block, not {self.namespace.block_bytes:,}"
            )

    def _hit(self, prefix: pb.Prefix, result: pb.Result | None) -> Hit:
        if link := self._connection.current:
            self._tiers = list(link.hello.tiers)
        result = result or pb.Result(miss=pb.Miss(reason="unavailable", block=prefix.start))
        names, why = result.tiers or self._tiers, result.miss
        return Hit(
            result.tokens,
            {name: result.tiers.get(name, 0) for name in TIERS if name in names},
            usage=Usage(read=result.tokens, uncached=self._length(prefix) - result.tokens),
            miss=Miss(why.reason, why.block, why.idle_seconds) if why.reason else None,
        )
