"""Three Valkey shards and two daemons on loopback: a prefix crosses between them, beside a plain Valkey client.

`python -m bench.shared_tier [SHARDS]`. The KV is a real model's, in the shape of an 8B model.
"""

import statistics
import sys
import time
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
import valkey

import tierstore
from bench.peers import real_kv
from bench.peers.work import LLAMA_8B, SMOLLM2, Work
from tests.shards import Shards
from tierstore import host
from tierstore.cli.measuring import settle
from tierstore.cli.scratch import ScratchDaemon
from tierstore.cli.terminal import print_table

RUNS = 5
PLAIN_VALUE_BYTES = (256 << 10, 1 << 20, 8 << 20)  # The plain client gets the best of these, pipelined or not.


def plain_loads(client, kv, out):
    """Store the KV raw, and return the ways to load it."""
    source, target = (tensor.view(-1).view(torch.uint8).numpy() for tensor in (kv, out))

    def load(size, together):
        starts = range(0, len(source), size)
        for first in range(0, len(starts), together):
            pipeline = client.pipeline(transaction=False)
            for start in starts[first : first + together]:
                pipeline.get(f"plain:{size}:{start}")
            for start, value in zip(starts[first:], pipeline.execute(), strict=False):
                target[start : start + size] = np.frombuffer(value, np.uint8)

    for size in PLAIN_VALUE_BYTES:
        for start in range(0, len(source), size):
            client.set(f"plain:{size}:{start}", source[start : start + size].data)
    return [partial(load, size, together) for size in PLAIN_VALUE_BYTES for together in (1, 8)]


def compare(work, one, two, plain):
    layout, tokens = tierstore.Layout(*work.model, torch.bfloat16), list(range(work.tokens))
    kv = torch.from_numpy(work.values()).view(torch.bfloat16)
    out, cache = torch.zeros_like(kv), two.cache("demo", layout)
    one.cache("demo", layout).store(tokens, kv)
    one.flush()

    def load():
        assert cache.load(tokens, out=out).tiers["shared"] == work.tokens

    loads = [load, *plain_loads(plain, kv, out)]
    seconds = [[] for _ in loads]
    for _ in range(RUNS):
        for way, times in zip(loads, seconds, strict=True):
            cache.evict(tokens, "dram")
            two.flush()
            out.zero_()
            began = time.perf_counter()
            way()
            times.append(time.perf_counter() - began)
            assert torch.equal(out.view(torch.int16), kv.view(torch.int16))
    ours, *theirs = map(statistics.median, seconds)
    shape = "×".join(map(str, work.model))
    rates = (f"{work.bytes / time / 1e9:.2f}" for time in (ours, min(theirs)))
    return f"{work.tokens:,} tokens of {shape}", *rates, f"{min(theirs) / ours:.2f}×"


def main(count="3"):
    if not real_kv.FILE.exists():
        real_kv.make()
    with ExitStack() as stack:
        shards = stack.enter_context(Shards(int(count)))
        settings = {"hbm": {"capacity": 0}, "dram": {"capacity": "1GiB"}, "disk": {"capacity": 0}}
        daemons = [stack.enter_context(ScratchDaemon(settings | {"shared": {"url": shards.url}})) for _ in range(2)]
        one, two = (stack.enter_context(tierstore.connect(daemon.address)) for daemon in daemons)
        plain = (valkey.ValkeyCluster if int(count) > 1 else valkey.Valkey).from_url(shards.url)
        print(f"Valkey on ports {shards.ports}, and two daemons; {host.cores()} cores of {host.cpu_name()}")
        print("Stored through the first daemon, loaded through the second, and every byte checked:\n")
        for daemon in daemons:
            settle(daemon)
        rows = [compare(work, one, two, plain) for work in (Work(SMOLLM2, 2048), Work(LLAMA_8B, 4096))]
        print_table(["KV", "tierstore GB/s", "plain client GB/s", "ratio"], rows)

        layout, tokens = tierstore.Layout(*LLAMA_8B, torch.bfloat16), list(range(4096))
        cache = two.cache("demo", layout)
        cache.load(tokens)
        one.clear("demo")
        print(f"\nAfter a clear through the first daemon, the second has {cache.lookup(tokens).tokens} tokens.")


if __name__ == "__main__":
    main(*sys.argv[1:])
