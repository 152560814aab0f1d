"""Heartbeats that keep prefixes in memory."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from tierstore.core.prompt import Prompt
from tierstore.server.requests import Prefix
from tierstore.server.state import State

MAX_BLOCKS, MAX_TENANT_BLOCKS = 1 << 23, 1 << 20
_LEAST_BLOCKS = 1 << 10  # What a shorter prefix counts as


@dataclass
class _Warm:
    prefix: Prefix
    until: float  # Microseconds
    due: float = 0


class Warmer:
    """The state's lock guards `_warm`."""

    def __init__(self, state: State, prefetch: Callable[[Prefix], None]) -> None:
        self._state, self._prefetch = state, prefetch
        self._warm: dict[tuple[bytes, bytes], _Warm] = {}

    def keep(self, prefix: Prefix, prompt: Prompt, seconds: float) -> None:
        """With the lock held, and the prompt just used."""
        ledger, name = self._state.ledger, (prefix.namespace.id, prefix.keys[-1:].tobytes())
        self._warm.pop(name, None)
        if seconds and prompt.length > prefix.start:
            self._check_room(prefix.namespace.tenant, prompt.length)
            held = replace(prefix, keys=prefix.keys[: prompt.length].copy())
            self._warm[name] = _Warm(held, prompt.time + min(seconds, ledger.terms.max_ttl) * 1e6)
            self._schedule(self._warm[name], prompt)

    def _check_room(self, tenant: str, blocks: int) -> None:
        taken = Counter({tenant: max(blocks, _LEAST_BLOCKS)})
        for warm in self._warm.values():
            taken[warm.prefix.namespace.tenant] += max(len(warm.prefix.keys), _LEAST_BLOCKS)
        if taken.total() > MAX_BLOCKS or (
            tenant in self._state.ledger.terms.quotas and taken[tenant] > MAX_TENANT_BLOCKS
        ):
            raise ValueError("too many prefixes are being kept warm: the limit is 8,192, and 1,024 for one tenant")

    def beat(self) -> None:
        with self._state.change() as ledger:
            now = ledger.now()
            for name, warm in list(self._warm.items()):
                if now > warm.until:
                    del self._warm[name]
                elif now >= warm.due:
                    prompt = warm.prefix.prompt(ledger)
                    if held := len(ledger.match(prompt, warm.prefix.start)):
                        ledger.use(prompt, warm.prefix.start + held)
                        self._schedule(warm, prompt)
                    else:
                        del self._warm[name]

    def _schedule(self, warm: _Warm, prompt: Prompt) -> None:
        """The next beat is at half of the prefix's shortest ttl."""
        state = self._state
        asked = state.ledger.index.ttl[state.ledger.rows(prompt, warm.prefix.start, prompt.length)]
        ttls = [*(getattr(state.config, name).ttl for name in state.tiers), *asked[asked > 0].tolist()]
        warm.due = prompt.time + min(ttls) / 2 * 1e6
        self._prefetch(warm.prefix)

    def hurry(self) -> None:
        """With the lock held: the ttls have changed."""
        for warm in self._warm.values():
            warm.due = 0
