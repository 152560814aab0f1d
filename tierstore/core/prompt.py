"""What the ledger knows of one call."""

from dataclasses import dataclass, field

from tierstore.control import NO_CONTROL, Control
from tierstore.core.history import Thread
from tierstore.core.index import Keys
from tierstore.core.owners import Owner


@dataclass
class Prompt:
    """One call's view of a prompt. All that the call does counts as one use, at `time`."""

    owner: Owner
    keys: Keys
    time: int
    control: Control = NO_CONTROL
    tokens: int = 0  # Its length, if it is a whole prompt and not a part of one
    length: int = 0  # The blocks that the call uses; `Ledger.use` sets it
    threads: list[Thread] = field(default_factory=list)  # Those that it renews; likewise
    disk_length: int | None = None  # The blocks on which the write budget may be spent, once that has been asked
