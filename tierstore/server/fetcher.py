"""Promotion from disk to DRAM."""

from dataclasses import dataclass

import numpy as np

from tierstore.core.index import Rows, leading
from tierstore.core.prompt import Prompt
from tierstore.core.space import Places
from tierstore.core.tier import Lease
from tierstore.server.state import State
from tierstore.tiers.disk.format import Block, Damaged, DiskError


@dataclass
class Fetched:
    lease: Lease  # On the blocks that are in DRAM, up to the first that is not
    no_room: bool = False  # The next block is on disk, and DRAM had no room for it


def fetch(state: State, prompt: Prompt, first: int, count: int) -> Fetched:
    """Lease blocks in DRAM, after reading those that are only on disk."""
    with state.lock:
        ledger = state.ledger
        # Many requests may want one cold prefix at once. It is read once, and the others wait for that.
        if state.reading:
            state.wait(lambda: state.reading.isdisjoint(ledger.rows(prompt, first, first + count).tolist()), None)
        rows = ledger.rows(prompt, first, first + count)
        in_dram = ledger.dram.holds(rows)
        present = Lease(ledger.dram, rows[in_dram])
        if in_dram.all():
            return Fetched(present)
        wanted = np.flatnonzero(~in_dram[: leading(in_dram | ledger.disk.holds(rows))])
        namespace = prompt.owner.namespace
        places = ledger.reserve(ledger.dram, len(wanted), namespace.block_bytes, namespace.tenant)
        reading = wanted[: len(places)]
        source = Lease(ledger.disk, rows[reading])
        blocks = state.disk_blocks(source.rows, places)
        state.reading.update(source.rows.tolist())
    outcome = _read(state, blocks)
    with state.change():
        state.reading.difference_update(source.rows.tolist())
        _commit(state, prompt, first + reading, source, places, outcome)
        present.release()
        rows = ledger.rows(prompt, first, first + count)
        lease = Lease(ledger.dram, rows[: leading(ledger.dram.holds(rows))])
        return Fetched(lease, no_room=len(places) < len(wanted) and len(lease.rows) == wanted[len(places)])


def _read(state: State, blocks: list[Block]) -> tuple[int, int] | DiskError:
    try:
        return state.disk.read(blocks) if state.disk and blocks else (0, 0)
    except DiskError as error:
        return error


def _commit(
    state: State, prompt: Prompt, blocks: Rows, source: Lease, places: Places, outcome: tuple[int, int] | DiskError
) -> None:
    ledger, rows, intact = state.ledger, source.rows, source.intact()
    source.release()
    sound, room = (0, 0) if isinstance(outcome, DiskError) else outcome
    good = intact & (np.arange(len(rows)) < sound)
    ledger.promote(ledger.dram, prompt, blocks[good], rows[good], places[good])
    ledger.dram.space.give(places[~good], prompt.owner.namespace.block_bytes)
    if isinstance(outcome, DiskError):
        state.disk_failed("read from", outcome)
        if isinstance(outcome, Damaged):
            ledger.drop(ledger.disk, rows[intact], "corrupt")
    elif sound < len(rows) and intact[sound]:
        ledger.counters.corrupt_blocks += 1
        if state.disk and room != ledger.disk.where[rows[sound]]:
            state.disk.lost_record = True
        state.warn("a disk record failed its checksum, and is a miss: see corrupt_blocks in `tierstore stats`")
        ledger.drop(ledger.disk, rows[sound : sound + 1], "corrupt")
