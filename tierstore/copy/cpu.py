"""Runs a copy plan on the CPU: several threads, no GIL."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from tierstore import host
from tierstore.copy.segments import Plan, Segments
from tierstore.native import LINE_BYTES, compiled, fetch_add, memcpy, prefetch, stream_line

THREADS = min(host.cores(), 8)  # More do not add memory bandwidth, and take cores from the engine
_BYTES_A_THREAD = 2 << 20  # Below this, waking a thread costs more than it saves
_BYTES_A_TURN = 1 << 18
_STREAM_FROM_BYTES = 4 << 20  # A smaller copy is better left in the cache for its reader
_AHEAD_BYTES = 4096  # The CPU's own prefetcher stops at each page's end, and knows nothing of the next piece


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS, "tierstore-copy")


os.register_at_fork(after_in_child=_helpers.cache_clear)


def copy(plan: Plan, threads: int = THREADS) -> None:
    """Return when every byte is copied. No thread touches the memory after that, even if this one is interrupted."""
    total = int(plan[:, 2].sum())
    if not total:
        return
    work = (plan, np.zeros(1, np.int64), max(1, len(plan) * _BYTES_A_TURN // total), total >= _STREAM_FROM_BYTES)
    helpers = []
    try:
        with suppress(RuntimeError):  # Python starts no thread once it has begun to exit.
            for _ in range(min(threads, total // _BYTES_A_THREAD) - 1):
                helpers.append(_helpers().submit(_take_turns, *work))
        _take_turns(*work)
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()


@cache
def warm() -> None:
    """Load the compiled loops, which would otherwise happen while a lease is held."""
    pair = np.zeros(2, np.uint8)
    copy(Segments.of([[pair.ctypes.data]], [0], 1).plan(pair.ctypes.data, np.array([[1, 1]]), load=True))


@compiled
def _take_turns(plan: Any, cursor: Any, turn: int, stream: bool) -> None:
    while True:
        first = fetch_add(cursor.ctypes.data, turn)
        if first >= len(plan):
            break
        for i in range(first, min(first + turn, len(plan))):
            source, target, length = plan[i, 0], plan[i, 1], plan[i, 2]
            done = 0
            if stream and length >= 2 * LINE_BYTES:
                done = -target % LINE_BYTES
                if done:
                    memcpy(target, source, done)
                following = min(i + 1, len(plan) - 1)
                beyond, last = plan[following, 0], plan[following, 2] - 1
                while done + LINE_BYTES <= length:
                    ahead = done + min(_AHEAD_BYTES, length)
                    prefetch(source + ahead if ahead < length else beyond + min(ahead - length, last))
                    stream_line(target + done, source + done)
                    done += LINE_BYTES
            if done < length:
                memcpy(target + done, source + done, length - done)
