"""Checks the parts that many requests share. A bad one raises ValueError."""

from dataclasses import dataclass

import numpy as np

from tierstore.control import NO_CONTROL, Control
from tierstore.core.holdings import MISS, SHARED, Sources
from tierstore.core.index import Keys
from tierstore.core.ledger import Ledger
from tierstore.core.prompt import Prompt
from tierstore.keys import Namespace, block_keys, check_block_count, count_keys, key_array
from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire.messages import read_control, read_namespace

DEFAULT_WAIT_SECONDS = 4.0
_MAX_WAIT_SECONDS = 3600.0


@dataclass(frozen=True)
class Prefix:
    """As the message of that name."""

    namespace: Namespace
    keys: Keys
    start: int = 0
    control: Control = NO_CONTROL
    tokens: int = 0
    reach: int = 0  # The blocks before this one that no local tier holds are in the shared tier.

    def prompt(self, ledger: Ledger, *, create: bool = False) -> Prompt:
        return ledger.prompt(self.namespace, self.keys, self.control, self.tokens, create=create)

    def match(self, ledger: Ledger, prompt: Prompt, gpu: str | None = None) -> Sources:
        """As `Ledger.match`, with the shared tier."""
        if not self.reach:
            return ledger.match(prompt, self.start, gpu)
        sources = ledger.sources(ledger.rows(prompt, self.start, ledger.usable(prompt, self.reach)), gpu)
        sources[sources == MISS] = SHARED
        return sources


def read_prefix(prefix: pb.Prefix) -> Prefix:
    namespace, keys, tokens = read_namespace(prefix.namespace), prefix.keys, prefix.prompt_tokens
    if prefix.tokens:
        if keys:
            raise ValueError("a prefix has tokens or keys, not both")
        check_block_count(len(prefix.tokens) // namespace.block_tokens)
        tokens = len(prefix.tokens)
        keys = block_keys(namespace, np.fromiter(prefix.tokens, np.uint32, tokens))
    blocks = count_keys(keys, prefix.start)
    if 0 < tokens < blocks * namespace.block_tokens:
        raise ValueError(f"prompt_tokens is {tokens}, but there are keys for {blocks * namespace.block_tokens}")
    control = read_control(prefix.control) if prefix.HasField("control") else NO_CONTROL
    return Prefix(namespace, key_array(keys), prefix.start, control, tokens)


def read_wait(seconds: float, default: float = DEFAULT_WAIT_SECONDS) -> float:
    if not seconds >= 0:
        raise ValueError(f"wait_seconds must be 0 or more, not {seconds}")
    return min(seconds, _MAX_WAIT_SECONDS) or default


def read_selection(selection: pb.Selection) -> tuple[str | None, str | None]:
    """The model and the tenant; None selects all."""
    model = selection.model if selection.HasField("model") else None
    return model, selection.tenant if selection.HasField("tenant") else None


def selects(selection: pb.Selection, namespace: Namespace) -> bool:
    model, tenant = read_selection(selection)
    return model in (None, namespace.model) and tenant in (None, namespace.tenant)
