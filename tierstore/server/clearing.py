"""Clears on this host."""

from tierstore.errors import Unavailable
from tierstore.server.state import State
from tierstore.tiers.disk.directory import UNDATED, Directory


class Clearer:
    """A clear is `begin`, under the state's lock, and then `finish`, which makes it durable."""

    def __init__(self, state: State, directory: Directory) -> None:
        self._state, self._directory = state, directory
        self._unmarked: dict[bytes, int] = {}  # When each name was cleared, until its mark is on disk

    def begin(self, names: set[bytes]) -> int:
        """Remove the namespaces that have any of these ids, and return their tokens."""
        with self._state.change() as ledger:
            held = {name for owner in ledger.owners.by_id.values() for name in owner.names if name in names}
            tokens = sum(map(ledger.clear, held))
            # Clears of what never existed must not fill the directory with marks.
            unsure = ledger.has_forgotten or not self._state.disk
            self._unmarked |= dict.fromkeys(names if unsure else held, ledger.now() if self._state.disk else UNDATED)
        return tokens

    def finish(self) -> None:
        with self._state.lock:
            marks = dict(self._unmarked)
        for name, time in marks.items():
            try:
                self._directory.mark_cleared(name, time)
            except OSError as error:
                raise Unavailable(f"cleared until the next restart only: cannot write to the disk: {error}") from None
            with self._state.lock:
                if self._unmarked.get(name) == time:
                    del self._unmarked[name]
