"""What the scheduler and the workers tell each other, inside vLLM's own messages.

A block is one page of one cache group, in all of that group's layers.
"""

from collections import Counter
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from tierstore.control import Control
from tierstore.engines.vllm.finder import Shortfall
from tierstore.engines.vllm.identity import Scope
from tierstore.keys import Namespace


@dataclass
class Shards(KVConnectorHandshakeMetadata):
    """For each cache group, the namespaces of one worker's pages, before a Scope completes them."""

    groups: list[list[Namespace]]


@dataclass(frozen=True)
class Run:
    """Consecutive blocks of one cache group, from block `start` to the last of `keys`."""

    group: int
    keys: bytes
    start: int
    pages: list[int]


@dataclass(frozen=True)
class Load:
    request: str
    scope: Scope
    control: Control
    runs: list[Run]
    prefill_seconds: float  # What computing the same tokens would take


@dataclass(frozen=True)
class Save:
    number: int
    scope: Scope
    control: Control
    runs: list[Run]


@dataclass
class Jobs(KVConnectorMetadata):
    loads: list[Load]
    saves: list[Save]
    resets: int


@dataclass
class Report(KVConnectorWorkerMetadata):
    saves: list[int] = field(default_factory=list)  # Those that have ended, well or not, once for each worker
    short: list[tuple[str, Shortfall]] = field(default_factory=list)  # Loads that ended early
    events: Counter[str] = field(default_factory=Counter)

    def aggregate(self, other: "Report") -> "Report":
        return Report(self.saves + other.saves, self.short + other.short, self.events + other.events)
