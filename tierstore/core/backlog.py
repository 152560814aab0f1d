"""What the disk has yet to be told."""

from collections import deque

import numpy as np

from tierstore.core.index import NO_ROWS, Rows, grown


class Backlog:
    """Blocks to write, oldest first; records to delete; and records whose last use has changed.

    The queue may name rows that have since left: `unwritten` says which still count. A None in it stands for a flush.
    """

    def __init__(self) -> None:
        self.unwritten = np.zeros(1, np.bool_)
        self.count = 0
        self.flushes_asked = self.flushes_done = 0
        self._queue: deque[Rows | None] = deque()
        self._deleted: list[Rows] = []
        self._touched: list[Rows] = []
        self._is_touched = np.zeros(1, np.bool_)

    def grow(self, size: int) -> None:
        self.unwritten, self._is_touched = grown(self.unwritten, size), grown(self._is_touched, size)

    @property
    def urgent(self) -> bool:
        """Whether there is work that should not wait. Changes of last use can."""
        return bool(self._queue or self._deleted)

    def write(self, rows: Rows) -> None:
        rows = rows[~self.unwritten[rows]]
        if len(rows):
            self.unwritten[rows] = True
            self.count += len(rows)
            self._queue.append(rows)

    def settle(self, rows: Rows) -> None:
        """These rows are written, or never will be."""
        self.count -= int(np.count_nonzero(self.unwritten[rows]))
        self.unwritten[rows] = False

    def put_first(self, rows: Rows) -> None:
        self._queue.appendleft(rows)

    def flush(self) -> int:
        """Return a ticket. All that is queued now is settled once `flushes_done` reaches it."""
        self._queue.append(None)
        self.flushes_asked += 1
        return self.flushes_asked

    def take(self, limit: int) -> Rows | None:
        """Up to `limit` of the next unwritten rows. None if a flush comes next, or nothing."""
        if not self._queue or (rows := self._queue[0]) is None:
            return None
        self._queue.popleft()
        if len(rows) > limit:
            self._queue.appendleft(rows[limit:])
        return rows[:limit][self.unwritten[rows[:limit]]]

    def take_flushes(self) -> int:
        count = 0
        while self._queue and self._queue[0] is None:
            self._queue.popleft()
            count += 1
        return count

    def delete(self, rows: Rows) -> None:
        if len(rows):
            self._deleted.append(rows)

    def take_deleted(self) -> Rows:
        rows, self._deleted = np.concatenate([NO_ROWS, *self._deleted]), []
        return rows

    def touch(self, rows: Rows) -> None:
        rows = rows[~self._is_touched[rows]]
        if len(rows):
            self._is_touched[rows] = True
            self._touched.append(rows)

    def take_touched(self) -> Rows:
        rows, self._touched = np.concatenate([NO_ROWS, *self._touched]), []
        self._is_touched[rows] = False
        return rows
