"""The GPU rows of docs/performance.md, as JSON. On a CPU, with a tiny model, all that needs no HBM is rehearsed."""

import json
import statistics
import time
from contextlib import contextmanager

import numpy as np
import torch
import transformers

import tierstore
from tierstore.cli import measuring
from tierstore.cli.scratch import ScratchDaemon
from tierstore.engines.transformers import PrefixCache
from tierstore.keys import BLOCK_TOKENS, block_keys

PAGE_TOKENS = 16
LLAMA_8B = {
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "vocab_size": 128_256,
    "max_position_embeddings": 1 << 17,
}


def seconds(step, device):
    """With the work that the step has queued on the device."""
    wait = torch.cuda.current_stream(device).synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    step()
    wait()
    return time.perf_counter() - start


def row(path, ratio, target, **figures):
    return {"path": path, **figures, "ratio": ratio, "target": target, "met": target and ratio >= target}


@contextmanager
def store(size, *, hbm, disk=False):
    room = size + (64 << 20)
    settings = {"hbm": {"capacity": room * hbm}, "dram": {"capacity": room}, "disk": {"capacity": 2 * room * disk}}
    with ScratchDaemon(settings) as daemon, tierstore.connect(daemon.address, timeout=60) as client:
        yield daemon, client


class Pages:
    """A prompt in an engine's scattered pages."""

    def __init__(self, client, layout, length, device):
        self.cache, self.tokens, self.device = client.cache("pages", layout), np.arange(length), device
        self.kv = torch.randint(256, (length * layout.token_bytes,), dtype=torch.uint8, device=device)
        self.pool = self.kv.clone()
        page_bytes = PAGE_TOKENS * layout.token_bytes // (2 * layout.layers)
        pages = np.random.default_rng(0).permutation(length // PAGE_TOKENS).reshape(-1, BLOCK_TOKENS // PAGE_TOKENS)
        offsets = np.arange(2 * layout.layers) * page_bytes * pages.size
        self.segments = tierstore.Segments.of(
            self.pool.data_ptr() + pages * page_bytes, offsets, page_bytes, device.index
        )
        self.keys = block_keys(self.cache.blocks.namespace, self.tokens)

    def store(self):
        self.cache.evict(self.tokens)
        return seconds(lambda: self.cache.blocks.store(self.keys, self.segments), self.device)

    def load(self, tier):
        hits = []
        self.pool.zero_()
        taken = seconds(lambda: hits.append(self.cache.blocks.load(self.keys, self.segments)), self.device)
        assert hits[0].tiers[tier] == len(self.tokens) and torch.equal(self.pool, self.kv)
        return taken

    def is_in_hbm(self):
        return self.cache.blocks.lookup(self.keys).tiers["hbm"] == len(self.tokens)

    def against(self, path, target, ours, to, source):
        """Take turns with one contiguous copy of as many bytes. The first turn pins the arena, and is left out."""
        turns = [(ours(), seconds(lambda: to.copy_(source, non_blocking=True), self.device)) for _ in range(8)]
        rate, limit = (self.kv.nbytes / statistics.median(times) / 1e9 for times in zip(*turns[1:], strict=True))
        return row(f"{path}, {len(self.tokens):,} tokens", rate / limit, target, gb_per_s=rate, limit_gb_per_s=limit)


def dram_rows(layout, length, device):
    with store(length * layout.token_bytes, hbm=False) as (_, client):
        pages = Pages(client, layout, length, device)
        pinned = torch.empty(pages.kv.shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
        yield pages.against("pages to DRAM", 0.9, pages.store, pinned, pages.kv)
        yield pages.against("DRAM to pages", 0.9, lambda: pages.load("dram"), pages.pool, pinned)


def hbm_rows(layout, length, device):
    with store(length * layout.token_bytes, hbm=True) as (_, client):
        pages = Pages(client, layout, length, device)
        pages.store()
        pages.load("dram")
        measuring.wait_until(pages.is_in_hbm, "promotion to HBM")
        yield pages.against("HBM to pages", 0.8, lambda: pages.load("hbm"), pages.pool, pages.kv)

        matrix = torch.randn(4096, 4096, dtype=torch.bfloat16, device=device)

        def matmuls(more):
            """Seconds for each batch, which is short beside a promotion. Asking the daemon is not timed."""
            times = []
            while more(times):
                times.append(seconds(lambda: [matrix @ matrix for _ in range(8)], device))
            return times

        during, idle, deadline = [], [], time.monotonic() + 60
        for _ in range(8):
            idle += matmuls(lambda times: len(times) < 40)[10:]
            pages.cache.evict(pages.tokens, "hbm")
            pages.cache.blocks.load(pages.keys, pages.segments)
            during += matmuls(lambda _: not pages.is_in_hbm() and time.monotonic() < deadline)
        during_ms, idle_ms = statistics.mean(during) * 1e3, statistics.mean(idle) * 1e3
        yield row("matmul speed during promotion", idle_ms / during_ms, 1 / 1.05, ms=during_ms, idle_ms=idle_ms)


def first_token_rows(model, layout, lengths, device):
    """The weights are random, which costs a prefill the same. The prompt has 16 new tokens after its cached part."""
    on_gpu, options = device.type == "cuda", {"max_new_tokens": 1, "do_sample": False, "pad_token_id": 0}
    with store(lengths[-1] * layout.token_bytes, hbm=on_gpu, disk=True) as (daemon, client):
        cached = PrefixCache(model, client)
        for length in lengths:
            ids = torch.randint(1, model.config.vocab_size, (1, length + 16), device=device)

            def first_token(generate, ids=ids):
                return seconds(lambda: generate(ids, attention_mask=torch.ones_like(ids), **options), device)

            def from_tier(tier, tokens=ids[0], length=length):
                if tier == "hbm":
                    cached.cache.load(tokens, device=device)
                measuring.wait_until(
                    lambda: not on_gpu or cached.cache.lookup(tokens).tiers["hbm"] == length, "promotion"
                )
                if tier != "hbm":
                    cached.cache.evict(tokens, "hbm" if tier == "dram" else "dram")
                if tier == "disk":
                    measuring.chill(daemon, client)
                taken = first_token(cached.generate)
                assert cached.hit.tiers[tier] == length
                return taken

            first_token(cached.generate)
            client.flush()
            prefill = first_token(model.generate)
            cached.cache.load(ids[0], device=device)
            for tier in ["hbm"] * on_gpu + ["dram", "disk"]:
                taken = statistics.median(from_tier(tier) for _ in range(3))
                path, target = (
                    f"first token from {tier}, {length:,} tokens",
                    10 if (tier, length) == ("dram", 1 << 15) else None,
                )
                yield row(path, prefill / taken, target, ms=taken * 1e3, prefill_ms=prefill * 1e3)
            cached.cache.clear()


def measure(shape, lengths, device):
    config = transformers.LlamaConfig(**shape)
    layout = tierstore.Layout(config.num_hidden_layers, config.num_key_value_heads, config.head_dim, torch.bfloat16)
    yield from dram_rows(layout, lengths[1], device)
    if device.type == "cuda":
        yield from hbm_rows(layout, lengths[-1], device)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    yield from first_token_rows(model, layout, lengths, device)


if __name__ == "__main__":
    gpu = torch.device("cuda:0")
    print(json.dumps({"device": measuring.device_name(gpu), "rows": list(measure(LLAMA_8B, [2048, 8192, 32768], gpu))}))
