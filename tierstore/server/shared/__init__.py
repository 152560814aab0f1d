"""The shared tier. It is outside the ledger: Valkey knows what it holds, and does its own eviction."""

from tierstore.server.clearing import Clearer
from tierstore.server.shared.clears import Clears
from tierstore.server.shared.reader import Reader
from tierstore.server.shared.writer import Writer
from tierstore.server.state import State
from tierstore.tiers.disk.directory import Directory
from tierstore.tiers.shared import Valkey


class SharedTier:
    def __init__(self, state: State, url: str, clearer: Clearer, directory: Directory) -> None:
        self.valkey = Valkey(url, state.config.shared.timeout)
        self.clears = Clears(state, self.valkey, clearer, directory)
        self.writer = Writer(state, self.valkey, self.clears)
        self.reader = Reader(state, self.valkey, self.clears)

    def close(self) -> None:
        """The state must be closing."""
        self.valkey.close()
        for part in (self.reader, self.writer, self.clears):
            part.close()
