"""Carries each clear to every host, through a sorted set in Valkey that has a rising stamp for each cleared id."""

import hashlib
import json
import secrets
import threading
import time
from contextlib import suppress
from typing import Any

from tierstore.core.owners import Owner
from tierstore.errors import Unavailable
from tierstore.server.clearing import Clearer
from tierstore.server.state import State
from tierstore.tiers.disk.directory import Directory
from tierstore.tiers.shared import Command, SharedError, Valkey

_SET = "tierstore:1:clears"
# Two members are not ids. If the set is lost its base changes, which voids every record: some may have been cleared.
_BASE, _VERSION = b"base", b"version"
MAX_IDS = 1 << 14
_FILE = "shared-clears"
_POLL_SECONDS = 0.2
_TRUST_SECONDS = 2.0  # A host that has not read the set for so long may have missed a clear, and keeps off the tier.


class Clears:
    """The state's lock guards `_stamps` and `_pending`, so a clear and its new generation take effect together.

    `_saving` is taken first, and keeps the file in step with them.
    """

    def __init__(self, state: State, valkey: Valkey, clearer: Clearer, directory: Directory) -> None:
        self._state, self._valkey, self._clearer, self._directory = state, valkey, clearer, directory
        saved: dict[str, Any] = {"stamps": {}, "pending": []}  # Without the file, every clear is applied again.
        with suppress(OSError):
            saved |= json.loads((state.disk and directory.read(_FILE)) or "{}")
        self._stamps = {bytes.fromhex(name): stamp for name, stamp in saved["stamps"].items()}  # As applied here
        self._pending = dict.fromkeys(map(bytes.fromhex, saved["pending"]), 0)  # When, for clears not yet in the set
        self._seen: list[float | None] = []  # The base and the version
        self._trusted_until = 0.0
        self._saving, self._stopped = threading.Lock(), threading.Event()
        self._tried = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="tierstore-shared-clears", daemon=True)
        self._thread.start()
        self._tried.wait(_TRUST_SECONDS)  # So that what was cleared while this daemon was down is not served

    @property
    def reachable(self) -> bool:
        return time.monotonic() < self._trusted_until and not self._valkey.resting

    def generation(self, owner: Owner) -> bytes | None:
        """With the lock held: what names a namespace's records now. None if the tier must not be used for it."""
        if not self.reachable or not self._pending.keys().isdisjoint(owner.names):
            return None
        stamps = [self._seen[0], *(self._stamps.get(name, 0.0) for name in owner.names)]
        return hashlib.sha256(owner.namespace.id + repr(stamps).encode()).digest()

    def clear(self, name: bytes, *, narrow: bool) -> int:
        """Return the tokens removed here, once the hosts that can reach Valkey have had time to follow.

        The set never shrinks, so there is a limit on `narrow` ids, of which a tenant can make any number.
        """
        with self._state.lock:
            if narrow and name not in self._stamps and len(self._stamps) + len(self._pending) >= MAX_IDS:
                raise ValueError(f"{MAX_IDS:,} different ids have been cleared: clear a whole model or tenant instead")
            tokens = self._clearer.begin({name})
            self._pending[name] = self._state.ledger.now()
        self._clearer.finish()
        self._save()
        with self._state.change():
            if not self._state.wait(lambda: name not in self._pending, _TRUST_SECONDS):
                raise Unavailable("cleared on this host, and on the others only when Valkey can be reached again")
        time.sleep(2 * _POLL_SECONDS)
        return tokens

    def _poll(self) -> None:
        while not self._stopped.is_set():
            with suppress(SharedError):
                try:
                    self._sync()
                except Unavailable as error:
                    self._state.warn("a clear from the shared tier: %s", error)
            self._tried.set()
            self._stopped.wait(_POLL_SECONDS)

    def _sync(self) -> None:
        began = time.monotonic()
        with self._state.lock:
            sent = dict(self._pending)
        commands: list[Command] = []
        for name in sent:  # The stamp changes whatever this host's clock says.
            commands += [("ZADD", _SET, "GT", int(time.time() * 1e3), name), ("ZINCRBY", _SET, 1, name)]
        if commands:
            self._change(commands)
        if commands or self._run([("ZMSCORE", _SET, _BASE, _VERSION)]) != self._seen:
            self._follow(sent)
        self._trusted_until = began + _TRUST_SECONDS

    def _follow(self, sent: dict[bytes, int]) -> None:
        """Apply each stamp that differs from this host's, and put back those that Valkey has lost."""
        read = ("ZRANGE", _SET, 0, -1, "WITHSCORES")
        if _BASE not in (flat := self._run([read])):
            flat = self._run([("ZADD", _SET, "NX", _random(), _BASE, _random(), _VERSION), read])
        stamps = dict(zip(flat[::2], map(float, flat[1::2]), strict=True))
        seen = [stamps.pop(_BASE, None), stamps.pop(_VERSION, None)]
        with self._state.change():
            changed = {name for name, stamp in stamps.items() if stamp != self._stamps.get(name)}
            self._clearer.begin(changed)
            self._stamps |= {name: max(stamps[name], self._stamps.get(name, 0.0)) for name in changed}
            self._pending = {name: time for name, time in self._pending.items() if sent.get(name) != time}
            self._seen, self._trusted_until = seen, time.monotonic() + _TRUST_SECONDS
        if lost := [(stamp, name) for name, stamp in self._stamps.items() if stamp > stamps.get(name, 0)]:
            self._seen = [seen[0]]  # Until this works, each poll tries again.
            self._change([("ZADD", _SET, "GT", *member) for member in lost])
        if changed:
            self._clearer.finish()
            self._save()

    def _change(self, commands: list[Command]) -> None:
        self._run([*commands, ("ZADD", _SET, _random(), _VERSION)])

    def _run(self, commands: list[Command]) -> Any:
        """Return the last reply."""
        replies = self._valkey.run(commands)
        if refusal := next((reply for reply in replies if isinstance(reply, Exception)), None):
            self._valkey.failed(str(refusal))
            raise SharedError(str(refusal))
        return replies[-1]

    def _save(self) -> None:
        with self._saving:
            with self._state.lock:
                stamps = {name.hex(): stamp for name, stamp in self._stamps.items()}
                data = json.dumps({"stamps": stamps, "pending": [name.hex() for name in self._pending]})
            try:
                if self._state.disk:
                    self._directory.write(_FILE, data.encode())
            except OSError as error:
                raise Unavailable(f"cannot note the clear on disk: {error}") from None

    def close(self) -> None:
        self._stopped.set()
        self._thread.join(_TRUST_SECONDS)


def _random() -> int:
    return secrets.randbits(52)  # A score is a double.
