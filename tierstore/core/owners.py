"""The namespaces that the store knows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tierstore.core.index import grown
from tierstore.keys import Namespace, model_id

MAX_NAMESPACES = 1 << 16


@dataclass(eq=False)
class Owner:
    """A namespace from its first store until it is cleared. Work begun for a retired owner is discarded."""

    namespace: Namespace
    number: int  # What the index holds in place of the namespace
    epoch: int  # When it began, in microseconds
    retired: bool = False

    @cached_property
    def names(self) -> tuple[bytes, bytes]:
        """The ids by which it can be cleared."""
        return self.namespace.id, model_id(self.namespace.model)


class Owners:
    """Owners by namespace and by number, with columns by number for work on many rows at once."""

    def __init__(self) -> None:
        self.by_id: dict[bytes, Owner] = {}
        self.by_number: dict[int, Owner] = {}
        self.block_bytes = np.zeros(1, np.int64)
        self.block_tokens = np.zeros(1, np.int64)
        self.last_number = 0  # Numbers are not reused, because disk records outlive their owners for a moment

    def add(self, owner: Owner) -> Owner:
        self.by_id[owner.namespace.id] = self.by_number[owner.number] = owner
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
