"""Waits for the writers of the disk and of the shared tier."""

from collections.abc import Callable

from tierstore.errors import Unavailable
from tierstore.server.requests import read_wait
from tierstore.server.shared import SharedTier
from tierstore.server.state import State
from tierstore.wire import tierstore_pb2 as pb


class Flusher:
    """`begin` and `done` need the state's lock."""

    def __init__(self, state: State, shared: SharedTier | None, boot_id: str) -> None:
        self._state, self._shared, self._boot_id = state, shared, boot_id
        self._last_ticket = 0

    def flush(self, request: pb.FlushRequest, cancelled: Callable[[], bool] = lambda: False) -> pb.FlushReply:
        wait = read_wait(request.wait_seconds, 0) or None
        self._state.require_disk()
        with self._state.change() as ledger:
            if request.ticket > self._last_ticket:
                raise ValueError(f"ticket {request.ticket} is not from this daemon")
            ticket = request.ticket or self.begin()
            self._state.wait(lambda: self.done(ticket) or cancelled(), wait)
            if self._state.closing:
                raise Unavailable("the daemon is shutting down")
            done, dropped = self.done(ticket), ledger.counters.dropped_tokens
        return pb.FlushReply(done=done, ticket=ticket, dropped_tokens=dropped, boot_id=self._boot_id)

    def begin(self) -> int:
        """Return a ticket."""
        self._last_ticket = self._state.ledger.flush() if self._state.disk else self._last_ticket + 1
        if self._shared:
            self._shared.writer.flush(self._last_ticket)
        return self._last_ticket

    def done(self, ticket: int) -> bool:
        on_disk = not self._state.disk or self._state.ledger.backlog.flushes_done >= ticket
        return on_disk and (not self._shared or self._shared.writer.flushes_done >= ticket)
