"""Loads the ledger's compiled loops. On first use they take seconds to compile, which no call can wait for."""

import math
import time
from types import SimpleNamespace

import numpy as np

from tierstore.core.ledger import Ledger
from tierstore.keys import BLOCK_TOKENS, Namespace


def warm() -> None:
    """All of them, whatever the settings, because a reload can change those."""
    rules = SimpleNamespace(
        ttl=math.inf, max_age=math.inf, granularity=BLOCK_TOKENS, policy="adaptive", write_budget=1 << 30
    )
    ledger = Ledger((1, rules), (1, rules), time.time)
    namespace = Namespace(model="warm", dtype="uint8", block_bytes=1)
    for key in (1, 2, 1):
        prompt = ledger.prompt(namespace, np.full((1, 4), key, np.uint64), create=True)
        ledger.use(prompt, 1, storing=True)
        ledger.commit(prompt, np.arange(1), ledger.reserve(ledger.dram, 1, 1))
