"""Named caches: prefixes that stay in the last tier until their names expire."""

import hashlib
import json
import logging
import math
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tierstore.config import format_size
from tierstore.core.holdings import MISS
from tierstore.core.index import ABSENT, Keys, leading
from tierstore.core.owners import Owner
from tierstore.core.tier import Lease
from tierstore.errors import Unavailable
from tierstore.keys import MAX_NAME_BYTES, key_array
from tierstore.server.requests import read_prefix, read_wait, selects
from tierstore.server.state import State
from tierstore.tiers.disk.directory import Directory
from tierstore.times import format_seconds, parse_seconds
from tierstore.wire import tierstore_pb2 as pb

log = logging.getLogger("tierstore")

MAX_PARTS, MAX_TENANT_PARTS = 1 << 14, 1 << 11


@dataclass(frozen=True, eq=False)
class _Part:
    """A name's prefix in one namespace."""

    name: str
    owner: Owner
    keys: Keys
    until: int  # Microseconds

    @property
    def file(self) -> str:
        return "named/" + hashlib.sha256(self.owner.namespace.id + self.name.encode()).hexdigest()

    @property
    def size(self) -> int:
        return len(self.keys) * self.owner.namespace.block_bytes

    def encode(self) -> bytes:
        fields = {"name": self.name, "namespace": self.owner.namespace.id.hex(), "epoch": self.owner.epoch}
        return json.dumps(fields | {"until": self.until, "keys": self.keys.tobytes().hex()}).encode()


class NamedCaches:
    """The state's lock guards the tables. `_saving` is taken first, and keeps the files in step with `_parts`."""

    def __init__(self, state: State, directory: Directory) -> None:
        self._state, self._ledger, self._directory = state, state.ledger, directory
        self._parts: dict[str, _Part] = {}  # By file
        self._coming: set[_Part] = set()  # Pinned and within the quota, but not yet saved
        self._saving = threading.Lock()
        if state.disk:
            try:
                self._restore()
            except OSError as error:
                log.error("cannot read the named caches: %s", error)

    def _restore(self) -> None:
        stale = []
        for file in self._directory.named():
            if (data := self._directory.read(file)) is None:
                log.warning("a named cache's file fails its checksum, so its name is lost")
                stale.append(file)
                continue
            fields = json.loads(data)
            owner = self._ledger.owners.by_id.get(bytes.fromhex(fields["namespace"]))
            part = owner and _Part(fields["name"], owner, key_array(bytes.fromhex(fields["keys"])), fields["until"])
            if part and part.owner.epoch == fields["epoch"] and part.file == file:
                self._parts[file] = part
            else:
                stale.append(file)
        self._pin(self._parts.values())
        for file in stale:
            self._directory.write(file, None)

    def __len__(self) -> int:
        return len({(part.owner.namespace.tenant, part.name) for part in self._live()})

    def create(self, request: pb.CreateNamedRequest) -> pb.NamedReply:
        prefix, wait = read_prefix(request.prefix), read_wait(request.wait_seconds)
        if not 0 < len(request.name.encode()) <= MAX_NAME_BYTES:
            raise ValueError(f"a name must have 1 to {MAX_NAME_BYTES} bytes")
        self._state.require_disk()
        with self._state.change() as ledger:
            prompt = prefix.prompt(ledger)
            end = prefix.start + len(ledger.match(prompt, prefix.start))
            if end == prefix.start or end < ledger.usable(prompt, len(prefix.keys)):
                raise ValueError(
                    f"only {end * prefix.namespace.block_tokens:,} tokens of the prefix are held: store it"
                )
            ledger.use(prompt, end)
            keys = prefix.keys[prefix.start : end].copy()  # A view would keep the whole request.
            part = _Part(request.name, prompt.owner, keys, self._until(request.ttl_seconds))
            self._check_age(part)
            self._check_quota(part)
            self._coming.add(part)
        try:
            if not self._reach_last_tier(part, wait):
                return pb.NamedReply(pending=True)
            with self._saving:
                self._write({part.file: part.encode()})
                self._replace([], [part])
        finally:
            with self._state.change():
                self._coming.remove(part)
                self._pin([part])
        return self._reply(self._find(prefix.namespace.tenant, request.name))

    def _reach_last_tier(self, part: _Part, seconds: float) -> bool:
        with self._state.change() as ledger:
            self._pin([part])
            rows = ledger.index.find(part.owner.number, part.keys)
            waiting = Lease(ledger.dram, rows[ledger.backlog.unwritten[rows]])
            ledger.backlog.put_first(waiting.rows)
            settled = self._state.wait(lambda: not ledger.backlog.unwritten[waiting.rows].any(), seconds)
            waiting.release()
            if self._state.closing:
                raise Unavailable("the daemon is shutting down")
            if settled and not ledger.last.holds(ledger.index.find(part.owner.number, part.keys)).all():
                raise Unavailable(f"the prefix did not reach the {ledger.last.name} tier, so it has no name")
            return settled

    def select(self, selection: pb.Selection) -> pb.NamedReply:
        return self._reply(part for part in self._live() if selects(selection, part.owner.namespace))

    def extend(self, request: pb.Name) -> pb.NamedReply:
        with self._saving:
            with self._state.lock:
                until = self._until(request.ttl_seconds)
                parts = [replace(part, until=until) for part in self._find(request.tenant, request.name)]
                for part in parts:
                    self._check_age(part)
            self._write({part.file: part.encode() for part in parts})
            self._replace([], parts)
        return self._reply(parts)

    def delete(self, request: pb.Name) -> pb.NamedReply:
        with self._saving:
            parts = self._find(request.tenant, request.name)
            reply = self._reply(parts)
            self._write({part.file: None for part in parts})
            self._replace(parts, [])
        return reply

    def expire(self) -> None:
        """Forget the names that have expired or been cleared. Lookups do not rely on this: it only frees the room."""
        if self._parts:
            with self._saving:
                live = set(self._live())
                stale = [part for part in self._parts.values() if part not in live]
                self._replace(stale, [])
                with suppress(Unavailable):  # The next start finds them stale too.
                    self._write({part.file: None for part in stale})

    def _write(self, files: dict[str, bytes | None]) -> None:
        try:
            for file, data in files.items() if self._state.disk else ():
                self._directory.write(file, data)
        except OSError as error:
            raise Unavailable(f"cannot save the named cache: {error}") from None

    def _replace(self, old: list[_Part], new: list[_Part]) -> None:
        with self._state.change():
            for part in old:
                del self._parts[part.file]
            self._parts |= {part.file: part for part in new}
            self._pin([*old, *new])

    def _pin(self, changed: Iterable[_Part]) -> None:
        prefixes: dict[Owner, list[tuple[Keys, int]]] = {part.owner: [] for part in changed if not part.owner.retired}
        for part in (*self._parts.values(), *self._coming) if prefixes else ():
            if part.owner in prefixes:
                prefixes[part.owner].append((part.keys, part.until))
        for owner, own in prefixes.items():
            self._ledger.pin(owner, own)

    def _live(self) -> list[_Part]:
        with self._state.lock:
            now = self._ledger.now()
            return [part for part in self._parts.values() if part.until >= now and not part.owner.retired]

    def _find(self, tenant: str, name: str) -> list[_Part]:
        parts = [part for part in self._live() if (part.owner.namespace.tenant, part.name) == (tenant, name)]
        if not parts:
            raise ValueError(f"there is no named cache {name!r:.100}: it may have expired")
        return parts

    def _until(self, ttl: float) -> int:
        if parse_seconds(ttl) > (cap := self._ledger.terms.max_ttl):
            raise ValueError(f"a ttl of {format_seconds(ttl)} is past control.max_ttl, which is {format_seconds(cap)}")
        return self._ledger.now() + int(min(ttl, 1e12) * 1e6)

    def _check_age(self, part: _Part) -> None:
        last = self._ledger.last
        rows = self._ledger.index.find(part.owner.number, part.keys)
        if last.max_age < math.inf and not last.young(rows[rows != ABSENT], part.until).all():
            raise ValueError(
                f"the prefix would pass its max_age of {format_seconds(last.max_age)} before that ttl ends"
            )

    def _check_quota(self, part: _Part) -> None:
        ledger, tenant, file = self._ledger, part.owner.namespace.tenant, part.file
        parts = [part, *self._coming, *(other for other in self._live() if other is not self._parts.get(file))]
        own = [other for other in parts if other.owner.namespace.tenant == tenant]
        quota = self._state.config.control.named_quota
        limits = [("control.named_quota", parts, ledger.last.capacity // 4 if quota is None else quota, MAX_PARTS)]
        if tenant in ledger.terms.quotas:
            limits.append(("the tenant's quota", own, ledger.room(ledger.last, tenant), MAX_TENANT_PARTS))
        for name, some, most_bytes, most in limits:
            if sum(other.size for other in some) > most_bytes:
                raise ValueError(f"{format_size(part.size)} more would pass {name} of {format_size(most_bytes)}")
            if len(some) > most:
                raise ValueError(f"there are {most:,} named prefixes, which is the limit: delete some")

    def _reply(self, parts: Iterable[_Part]) -> pb.NamedReply:
        """A name with several parts has the tokens and the time of its shortest, and the size of all."""
        ledger, caches = self._ledger, dict[tuple[str, str], pb.NamedCache]()
        for part in parts:
            namespace = part.owner.namespace
            with self._state.lock:
                rows = ledger.index.find(part.owner.number, part.keys)
                held = leading(ledger.sources(rows) != MISS)
                tokens = int(np.max(ledger.index.depth[rows[:held]] + 1, initial=0)) * namespace.block_tokens
                seconds = (part.until - ledger.now()) / 1e6
            first = pb.NamedCache(
                name=part.name,
                tenant=namespace.tenant,
                model=namespace.model,
                tokens=tokens,
                expires_in_seconds=seconds,
            )
            cache = caches.setdefault((namespace.tenant, part.name), first)
            cache.tokens, cache.expires_in_seconds = min(cache.tokens, tokens), min(cache.expires_in_seconds, seconds)
            cache.bytes += part.size
        return pb.NamedReply(caches=[caches[key] for key in sorted(caches)])
