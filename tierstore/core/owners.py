"""The namespaces that the store knows."""

import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tierstore.core.index import NO_ROWS, Rows, grown
from tierstore.keys import Namespace, model_id

MAX_NAMESPACES = 1 << 16
MAX_TENANT_NAMESPACES = 1 << 12  # For a tenant in the config, so that it cannot use up the others'


def selection_id(model: str | None, tenant: str | None) -> bytes:
    """Stands for every namespace of a model, of a tenant, or of both."""
    if tenant is None and model is not None:
        return model_id(model)
    return hashlib.sha256(b"tierstore tenant 1" + json.dumps([tenant, model]).encode()).digest()


@dataclass(eq=False)
class Owner:
    """A namespace from its first store until it is cleared. Work begun for a retired owner is discarded."""

    namespace: Namespace
    number: int  # What the index holds in place of the namespace
    epoch: int  # When it began, in microseconds
    retired: bool = False
    hit_tokens: int = 0
    miss_tokens: int = 0
    pinned: Rows = field(default_factory=lambda: NO_ROWS)  # As of the last `Ledger.pin`

    @cached_property
    def names(self) -> tuple[bytes, ...]:
        """The ids by which it can be cleared."""
        model, tenant = self.namespace.model, self.namespace.tenant
        return self.namespace.id, selection_id(model, None), selection_id(None, tenant), selection_id(model, tenant)


class Owners:
    """Owners by namespace and by number, with columns by number for work on many rows at once."""

    def __init__(self) -> None:
        self.by_id: dict[bytes, Owner] = {}
        self.by_number: dict[int, Owner] = {}
        self._by_tenant: defaultdict[str, set[int]] = defaultdict(set)
        self.block_bytes = np.zeros(1, np.int64)
        self.block_tokens = np.zeros(1, np.int64)
        self.last_number = 0  # Numbers are not reused, because disk records outlive their owners for a moment

    def add(self, owner: Owner) -> Owner:
        self.by_id[owner.namespace.id] = self.by_number[owner.number] = owner
        self._by_tenant[owner.namespace.tenant].add(owner.number)
        self.last_number = max(self.last_number, owner.number)
        if owner.number >= len(self.block_bytes):
            self.block_bytes = grown(self.block_bytes, 2 * owner.number)
            self.block_tokens = grown(self.block_tokens, 2 * owner.number)
        self.block_bytes[owner.number] = owner.namespace.block_bytes
        self.block_tokens[owner.number] = owner.namespace.block_tokens
        return owner

    def retire(self, owner: Owner) -> None:
        owner.retired = True
        del self.by_id[owner.namespace.id], self.by_number[owner.number]
        numbers = self._by_tenant[owner.namespace.tenant]
        numbers.remove(owner.number)
        if not numbers:
            del self._by_tenant[owner.namespace.tenant]

    def numbers(self, tenant: str) -> list[int]:
        return list(self._by_tenant.get(tenant, ()))
