"""Runs several replays at once."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import wait
from threading import Thread

from tierstore import host
from tierstore.config import Config
from tierstore.core.warm import warm
from tierstore.planning.replay import Outcome, replay
from tierstore.planning.traces import Request

Advance = Callable[[str], None]  # Is told the stage, each time a replay ends

_requests: Sequence[Request] = ()  # In a worker


def replay_each(
    requests: Sequence[Request], configs: Sequence[Config], compression: float, stage: str, advance: Advance
) -> list[Outcome]:
    warm()  # The workers are forked, so they share the compiled loops and the requests.
    workers, outcomes = min(len(configs), host.cores()), []
    try:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _begin, (requests,)) as pool:
            for outcome in pool.map(_replay, configs, [compression] * len(configs)):
                outcomes.append(outcome)
                advance(stage)
    except BrokenProcessPool:
        raise MemoryError("a replay was killed, perhaps for lack of memory: try a shorter trace") from None
    return outcomes


def _begin(requests: Sequence[Request]) -> None:
    global _requests
    _requests = requests
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        wait([parent.sentinel])
        os._exit(1)


def _replay(config: Config, compression: float) -> Outcome:
    return replay(_requests, config, compression)
