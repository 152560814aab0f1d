"""Recognizes each prompt as the return of an earlier one, whether or not its blocks are still held."""

from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tierstore.core.hazard import NO_GAP, SLOTS, VALUES, Hazard
from tierstore.core.index import Keys
from tierstore.native import compiled_brief

# What a thread's last request was: its first; the one before, with more; the same again; the one before, with another
# ending. A FORK is a prefix from which several threads start, and a STUB an ending that its thread has left behind.
FIRST, LONGER, REPEAT, EDITED, FORK, STUB = range(6)

_MARKS, _WAYS = 1 << 20, 4
_SAME_REQUEST = 10.0  # Seconds within which a call can be part of the request before it
_TICK = 0.05  # Each request takes at least this long, so traffic that is too fast for the bins is timed by counting
_POPULAR = 64  # Threads from a fork with this many, such as an application's system prompt, are a family of their own


@dataclass(slots=True, eq=False)
class Thread:
    """A conversation, or any other line of prompts that each take up most of the one before. Depths are in blocks."""

    kind: int
    base: int  # The blocks up to here are shared with other threads
    start: int  # The last request was new from here
    length: int
    time: float
    family: int
    turns: int = 0
    gap: float = NO_GAP
    usual_gap: float = NO_GAP
    stored: bool = False  # Whether the last call was a store
    reached: int = 0  # How many blocks the last call named
    slot: int = -1


class History:
    """The threads that were used last, each found by marks: hashes of a few of its keys, closest near its two ends.

    Two prompts whose marks collide are only ranked amiss.
    """

    def __init__(self) -> None:
        self.hazard = Hazard()
        self._threads: OrderedDict[int, Thread] = OrderedDict()  # By slot, the least recent first
        self._marks = np.zeros((_MARKS // _WAYS, _WAYS, 2), np.uint32)  # A hash, and the name of its thread
        self._names = np.zeros(SLOTS, np.uint32)  # The slot, plus SLOTS for each thread that has had it
        self._bases = np.zeros(SLOTS, np.int64)

    def observe(
        self, namespace: int, keys: Keys, time: float, known: int, *, storing: bool, whole: bool
    ) -> list[Thread]:
        """Note a call on a prompt, or on its start if not `whole`. A store has nothing to add to `known` blocks.

        Return the threads that it renews: the fork that it starts from, if any, and then its own.
        """
        slot, depth = _find(self._marks, self._names, self._bases, namespace, keys)
        old, length, hazard, recent, wanted = self._threads.get(slot), len(keys), self.hazard, False, True
        if old:
            # An engine loads a prompt, and then stores it, each in pieces. Only the first call shows that it is wanted.
            recent = max(time, hazard.now) - old.time <= _SAME_REQUEST
            after_load = recent and not old.stored and (storing or not whole)
            wanted = not (after_load or (storing and known >= min(depth, old.reached) and (recent or not whole)))
            if not whole and length < old.length and 4 * (length - depth) <= min(depth - old.base, old.length - depth):
                depth = old.length  # As far as the marks can tell, it is a piece of the same prompt.
        another = wanted or not recent
        hazard.now = max(float(time), hazard.now + (_TICK if another else 1e-6))  # No two calls tie.
        if another:
            hazard.sweep()
        new = Thread(FIRST, depth, depth, max(depth, length), hazard.now, min(depth, 1), stored=storing)
        renewed = self._follow(old, new, another, wanted) if old else [new]
        if len(renewed) > 1 and renewed[0].turns > _POPULAR:
            new.family = 2 + int(keys[depth - 1, 0]) % (VALUES - 2)
        for thread in renewed:
            thread.reached = length
            self._watch(thread)
            if thread.length <= length:
                name, fork = self._names[thread.slot], thread.kind == FORK
                _mark(self._marks, self._names, name, namespace, keys[: thread.length], thread.base, fork)
        return renewed

    def _follow(self, old: Thread, new: Thread, another: bool, wanted: bool) -> list[Thread]:
        """Tell what a prompt is to the thread with which it shares the most. It may be `another` request, or not."""
        depth, gap, heir = new.base, max(new.time - old.time, _TICK), old
        if 2 * (depth - old.base) < old.length - old.base:
            heir = Thread(FORK, old.base, old.base, depth, new.time, old.family, 0, gap, gap)
            old.base = self._bases[old.slot] = depth
            another = False
        elif wanted:
            self.hazard.returned(old.slot)
        if heir is old and depth < old.length:
            # Two prompts in a row that part from their thread at one place show a fork there.
            forks = old.kind == EDITED and depth == old.start
            heir = replace(old, kind=FORK if forks else EDITED, start=depth, length=depth, slot=-1)
            old.kind, old.base = STUB, depth
            self._watch(old)
        elif heir.kind != FORK and (another or heir.kind in (REPEAT, STUB)):
            heir.kind, heir.start = LONGER if new.length > depth else REPEAT, depth
        if another:
            share = 1.0 if heir.usual_gap == NO_GAP else max(0.15, 1 / (heir.turns + 1))
            heir.usual_gap = abs(heir.usual_gap) ** (1 - share) * gap**share
            heir.gap, heir.turns = gap, heir.turns + 1
        heir.time, heir.stored = new.time, new.stored
        if heir.kind == FORK:
            return [heir, new] if new.length > depth else [heir]
        heir.length = new.length
        return [heir]

    def _watch(self, thread: Thread) -> None:
        if thread.slot < 0:
            thread.slot = len(self._threads) if len(self._threads) < SLOTS else next(iter(self._threads))
            self._names[thread.slot] = (int(self._names[thread.slot]) or thread.slot) % (1 << 31) + SLOTS
        self._threads[thread.slot], self._bases[thread.slot] = thread, thread.base
        self._threads.move_to_end(thread.slot)
        kind, turns, added = thread.kind, thread.turns, (thread.length - thread.start).bit_length()
        traits = (
            kind,
            min((turns**2).bit_length(), 9),
            0 if kind >= FORK else min(added, 15) + 16 * (kind > FIRST),
            (thread.length - thread.base).bit_length(),
            thread.family,
            0 if thread.usual_gap == NO_GAP else 1 + int(thread.usual_gap).bit_length(),
            4 * min(turns.bit_length(), 3) + min(added // 2, 3),
        )
        self.hazard.watch(thread.slot, thread.time, max(0, kind - EDITED), traits, (thread.gap, thread.usual_gap))


@compiled_brief
def _hash(namespace: int, keys: Any, depth: int, fork: bool) -> Any:
    """The set of marks, and the mark, for the prefix of this many blocks."""
    mixed = np.uint64(2 * namespace + fork)
    for word in range(4):
        mixed = (mixed * np.uint64(0xBF58476D1CE4E5B9) ^ keys[depth - 1, word]) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
    return np.int64(mixed) & (_MARKS // _WAYS - 1), np.uint32(mixed >> np.uint64(32))


@compiled_brief
def _find(marks: Any, names: Any, bases: Any, namespace: int, keys: Any) -> tuple[int, int]:
    """The slot of the thread with the deepest mark on a prompt, or -1, and that depth."""
    for depth in range(len(keys), 0, -1):
        for fork in (True, False):
            home, mark = _hash(namespace, keys, depth, fork)
            for way in range(_WAYS):
                name = marks[home, way, 1]
                slot = int(name) % SLOTS
                if name and marks[home, way, 0] == mark and names[slot] == name and depth > bases[slot]:
                    return slot, depth
    return -1, 0


@compiled_brief
def _mark(marks: Any, names: Any, name: int, namespace: int, keys: Any, base: int, fork: bool) -> None:
    for depth in range(len(keys) if fork else base + 1, len(keys) + 1):
        # A depth is marked if its lowest set bit is at least an eighth of its distance from the nearer end.
        if 8 * (depth & -depth) >= min(depth - base, len(keys) - depth):
            home, mark = _hash(namespace, keys, depth, fork)
            chosen = int(mark) % _WAYS
            for way in range(_WAYS):
                other = marks[home, way, 1]
                if marks[home, way, 0] == mark:
                    chosen = way
                    break
                if not other or names[other % SLOTS] != other:
                    chosen = way
            marks[home, chosen, 0], marks[home, chosen, 1] = mark, name
