"""Time stores and loads through SGLang's cache, beside a plain copy: python -m bench.sglang_pages"""

from tests.engines.sglang.rig import Engine, prompt, write_model

# isort: split

import gc
import logging
import math
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

from tierstore.cli.scratch import ScratchDaemon
from tierstore.engines.sglang import weights

TOKENS, RUNS = 16320, 5  # Not whole batches, as most prompts are not
SHAPE = {"layer_num": 32, "head_num": 4, "head_dim": 128}  # One of two ranks of Llama 3.1 8B
BYTES = TOKENS * 2 * 2 * math.prod(SHAPE.values())


def speed(action):
    """In GB/s."""
    start = perf_counter()
    action()
    return BYTES / (perf_counter() - start) / 1e9


def measure(engine):
    stores, loads = [], []
    for seed in range(RUNS + 1):
        tokens = prompt(TOKENS, seed)
        stores.append(speed(partial(engine.insert, tokens)))
        engine.flush()
        loads.append(speed(partial(engine.prefetch, tokens)))
        assert engine.match(tokens)[1] == TOKENS
        engine.flush()
        engine.backend.clear()
    engine.close()
    return median(stores[1:]), median(loads[1:])


def main():
    logging.disable(logging.WARNING)
    weights.process_start = lambda: math.inf
    source, target = np.ones(BYTES, np.uint8), np.ones(BYTES, np.uint8)
    print(
        f"memcpy of {BYTES:,} bytes: {median(speed(partial(np.copyto, target, source)) for _ in range(RUNS)):.1f} GB/s"
    )
    store = {"hbm": {"capacity": 0}, "dram": {"capacity": 2 * BYTES}, "disk": {"capacity": 0}}
    with tempfile.TemporaryDirectory() as directory, ScratchDaemon(store, Path(directory)) as daemon:
        start = partial(Engine, write_model(Path(directory, "model")), {"address": daemon.address}, shape=SHAPE)
        for layout in ("page_first", "layer_first"):
            for page in (64, 16, 1):
                stored, loaded = measure(start(page=page, size=TOKENS, hicache_mem_layout=layout, hicache_ratio=2.1))
                print(f"{layout}, {page}-token pages: store {stored:.1f} GB/s, load {loaded:.1f} GB/s", flush=True)
                gc.collect()


if __name__ == "__main__":
    main()
