"""What a load and a store have in common: each is a series of leases, which the arena socket or a stream serves."""

from dataclasses import dataclass
from typing import Protocol

from tierstore.core.space import Extents
from tierstore.wire import tierstore_pb2 as pb

BATCH_BYTES = 256 << 20
STALL_SECONDS = 30.0  # After so long without progress, a load or a stream loses its leases
ROOM_SECONDS = 0.5  # How long to wait for other calls' leases when they fill DRAM


@dataclass(frozen=True)
class Batch:
    """Consecutive blocks of the prompt, and the extents that they are in or should go to."""

    first: int
    count: int
    extents: Extents
    hbm: bool = False


class Transfer(Protocol):
    def next(self) -> Batch | pb.Result:
        """Finish the last batch, whose copy has ended, and lease the next. After the last comes the result."""

    def close(self) -> None:
        """Give up whatever is still leased."""
