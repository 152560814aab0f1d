"""Ways in which other KV caches have failed their users, where no test of one part covers them."""

import os
import subprocess
import sys
import threading
from pathlib import Path

from tests.data import LAYOUT, load_exact, prompt
from tierstore.config import load_config
from tierstore.tiers import arena

STORE_OR_LOAD = """
import sys, tierstore
from tests.stress.prompts import NAMESPACES, Prompt
from tierstore.keys import block_keys
prompt = Prompt(NAMESPACES[-1], [0, 0])
prompt.keys = block_keys(prompt.namespace, range(128))
with tierstore.connect(sys.argv[1]) as client:
    print(getattr(prompt, sys.argv[2])(client.blocks(prompt.namespace)).tokens)
"""


def test_process_with_another_hash_seed_hits(serve, pytestconfig):
    command = [sys.executable, "-c", STORE_OR_LOAD, serve(disk={"capacity": 0}).address]
    for seed, call in enumerate(("store", "load"), 1):
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        assert subprocess.check_output([*command, call], env=environment, cwd=pytestconfig.rootpath) == b"128\n"


def test_odd_tenant_names_stay_apart_through_a_restart_and_a_clear(embed):
    tenants = ["", " ", "a", "A", "a/b", "../a", "a\0", "a\n", "é", "e\u0301", "🙂", "x" * 4096]
    tokens = prompt(0, 64)[0]
    with embed() as client:
        for seed, tenant in enumerate(tenants):
            client.cache("m", LAYOUT, tenant=tenant).store(tokens, prompt(seed, 64)[1])
        client.clear(tenant="../a")
    client = embed()
    for seed, tenant in enumerate(tenants):
        hit = load_exact(client.cache("m", LAYOUT, tenant=tenant), tokens, prompt(seed, 64)[1])
        assert hit.tokens == (0 if tenant == "../a" else 64)


def test_store_serves_before_a_large_arena_is_ready(embed, monkeypatch):
    served, madvise = threading.Event(), arena.madvise

    def stalled_in_the_background(*arguments):
        if threading.current_thread().name == "tierstore-warm":
            served.wait()
        return 0 if served.is_set() else madvise(*arguments)

    monkeypatch.setattr(arena, "madvise", stalled_in_the_background)
    tokens, kv = prompt(1, 128)
    try:
        with embed(dram={"capacity": "2GiB"}, disk={"capacity": 0}) as client:
            cache = client.cache("m", LAYOUT)
            cache.store(tokens, kv)
            assert load_exact(cache, tokens, kv).tokens == 128
            files = [path.stat() for path in list(Path("/proc/self/fd").iterdir()) if path.exists()]
            assert {0 < file.st_blocks * 512 < 1 << 29 for file in files if file.st_size == 2 << 30} == {True}
    finally:
        served.set()


def test_time_with_a_stray_full_stop_is_understood_or_refused_by_name():
    try:
        assert load_config({"dram": {"ttl": "2 hr."}}).dram.ttl == 7200
    except ValueError as error:
        assert "dram.ttl: '2 hr.'" in str(error)
