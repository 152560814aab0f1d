"""Heartbeats that keep prefixes in memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tierstore.core.ledger import Prompt
from tierstore.server.requests import Prefix
from tierstore.server.state import State

MAX_WARM, MAX_TENANT_WARM = 1 << 13, 1 << 10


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
        ledger, tenant, name = (
            self._state.ledger,
            prefix.namespace.tenant,
            (prefix.namespace.id, prefix.keys[-1:].tobytes()),
        )
        self._warm.pop(name, None)
        if seconds and prompt.length > prefix.start:
            own = sum(warm.prefix.namespace.tenant == tenant for warm in self._warm.values())
            if len(self._warm) >= MAX_WARM or (tenant in ledger.terms.quotas and own >= MAX_TENANT_WARM):
                raise ValueError(f"the limit is {MAX_WARM:,} warm prefixes, and {MAX_TENANT_WARM:,} for one tenant")
            held = replace(prefix, keys=prefix.keys[: prompt.length].copy())
            self._warm[name] = _Warm(held, prompt.time + min(seconds, ledger.terms.max_ttl) * 1e6)
            self._schedule(self._warm[name], prompt)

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
