"""The store under random and concurrent use."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from itertools import takewhile

import pytest
import torch

import tierstore
from tests.conftest import settings
from tests.data import BLOCK, LAYOUT, eventually, leased, load_exact, noise, same
from tierstore.config import load_config
from tierstore.core.policies import POLICIES
from tierstore.inprocess import client_of
from tierstore.server.store import Store

ODD = tierstore.Layout.mla(3, 100, torch.float32)


def path_tokens(path):
    return [token for step in path for token in [step] * 64]


def path_kv(layout, path, salt=0):
    """Each block's bytes follow from the whole path up to it."""
    blocks = [noise(layout, 64, hash((salt, *path[: i + 1])) % 2**63) for i in range(len(path))]
    return torch.cat(blocks, layout.token_dim)


TTL, MAX_TTL, MAX_AGE, WAIT = 50, 100, 300, 11  # No limit is a multiple of a wait, so none is ever met exactly.


@dataclass
class Held:
    salt: int
    born: float
    used: float
    ttl: float


class Model:
    """What the manual promises of a store with room for all. Each step checks one call against it."""

    def __init__(self, open_store, clock, choose):
        self.open_store, self.clock, self.choose = open_store, clock, choose
        self.server, self.client = open_store()
        self.held = {}  # By tenant and path
        self.names = {}  # By tenant and name: its blocks, and when it expires

    def step(self, action):
        self.tenant, self.path = self.choose.choice("ab"), self.choose.choices(range(2), k=self.choose.randint(1, 4))
        self.cache, self.tokens = self.client.cache("m", LAYOUT, tenant=self.tenant), path_tokens(self.path)
        self.blocks = [(self.tenant, tuple(self.path[: i + 1])) for i in range(len(self.path))]
        self.run = list(takewhile(self.held.__contains__, self.blocks))
        self.name, self.now = self.choose.choice("xy"), self.clock.seconds
        assert self.cache.lookup(self.tokens).tokens == len(self.run) * 64
        getattr(self, action)()
        self.forget()
        listed = {(each.tenant, each.name): each.tokens for each in self.client.list_named()}
        assert listed == {name: len(blocks) * 64 for name, (blocks, _) in self.names.items()}

    def forget(self):
        now = self.clock.seconds
        self.names = {name: value for name, value in self.names.items() if value[1] > now}
        self.held = {
            block: held
            for block, held in self.held.items()
            if now - held.born < MAX_AGE and (now - held.used < held.ttl or self.is_named(block))
        }

    def is_named(self, block):
        return any(block in blocks for blocks, _ in self.names.values())

    def use(self, blocks, ttl=None):
        for block in blocks:
            self.held[block].used, self.held[block].ttl = self.now, max(self.held[block].ttl, min(ttl or 0, MAX_TTL))

    def any_ttl(self):
        return self.choose.choice([None, None, 15, 80, 1000])

    def store(self):
        salt, ttl, head = self.choose.randrange(1 << 30), self.any_ttl(), self.choose.choice([0, 0, 1, 2])
        breakpoints = {head * 64: 2000} if head else {}
        blocks = self.blocks[:head] if head and not ttl else self.blocks
        for i, block in enumerate(blocks):
            self.held.setdefault(block, Held(salt, self.now, self.now, 0))
            self.use([block], 2000 if i < head else ttl or TTL)
        stored = self.cache.store(self.tokens, path_kv(LAYOUT, self.path, salt), ttl=ttl, breakpoints=breakpoints)
        assert stored.tokens == 64 * len(list(takewhile(self.held.__contains__, self.blocks)))

    def load(self):
        hit = self.cache.load(self.tokens, ttl=(ttl := self.any_ttl()))
        assert (hit.tokens, hit.miss is None) == (len(self.run) * 64, self.run == self.blocks)
        for i, block in enumerate(self.run):
            assert same(
                hit.kv[:, :, i * 64 : i * 64 + 64], path_kv(LAYOUT, block[1], self.held[block].salt)[:, :, -64:]
            )
        self.use(self.run, ttl)

    def touch(self):
        ttl = self.any_ttl()
        assert self.cache.touch(self.tokens, ttl=ttl).tokens == len(self.run) * 64
        self.use(self.run, ttl)

    def evict(self):
        removed = self.cache.evict(self.tokens).tokens
        gone = [self.held.pop(block) for block in self.blocks if block in self.held and not self.is_named(block)]
        assert removed == len(gone) * 64 or any(map(self.is_named, self.blocks))

    def demote(self):
        self.cache.evict(self.tokens, "dram")

    def clear(self):
        self.cache.clear() if self.choose.random() < 0.5 else self.client.clear(tenant=self.tenant)
        self.held = {block: held for block, held in self.held.items() if block[0] != self.tenant}
        self.names = {name: value for name, value in self.names.items() if name[0] != self.tenant}

    def create_named(self):
        if self.run == self.blocks:
            self.use(self.run)
        self.keep(self.blocks, lambda ttl: self.cache.create_named(self.name, self.tokens, ttl))

    def extend_named(self):
        blocks, _ = self.names.get((self.tenant, self.name), ([None], 0))
        self.keep(blocks, lambda ttl: self.client.extend_named(self.name, ttl, tenant=self.tenant))

    def keep(self, blocks, call):
        ttl = self.choose.choice([30, 90])
        if all(block in self.held and self.now + ttl - self.held[block].born < MAX_AGE for block in blocks):
            assert call(ttl).tokens == len(blocks) * 64
            self.names[self.tenant, self.name] = (blocks, self.now + ttl)
        else:
            with pytest.raises(ValueError, match=r"store it|no named cache|max_age"):
                call(ttl)

    def delete_named(self):
        with nullcontext() if self.names.pop((self.tenant, self.name), None) else pytest.raises(ValueError):
            self.client.delete_named(self.name, tenant=self.tenant)

    def wait(self):
        self.clock.seconds += WAIT
        if any(until < self.clock.seconds for _, until in self.names.values()):
            self.server.service.tick()  # Until then, an evict still spares the blocks of a name that has expired.

    def restart(self):
        self.client.close()
        self.clock.seconds += WAIT * self.choose.randrange(3)
        self.server, self.client = self.open_store()


STEPS = {"store": 40, "load": 40, "touch": 12, "evict": 8, "demote": 12, "clear": 2, "wait": 24, "restart": 1}
STEPS |= {"create_named": 10, "extend_named": 4, "delete_named": 3}


@pytest.mark.parametrize(("seed", "policy"), list(enumerate(POLICIES)))
def test_store_with_room_for_all_agrees_with_a_plain_model(tmp_path, clock, seed, policy):
    dram, disk = {"ttl": 20, "policy": policy}, {"path": tmp_path, "ttl": TTL, "policy": policy}
    config = load_config(settings(dram=dram, disk=disk, control={"max_ttl": MAX_TTL, "max_age": MAX_AGE}))
    choose = random.Random(seed)
    with ExitStack() as stack:

        def open_store():
            return (store := Store(config, clock)), stack.enter_context(client_of(store, 20))

        model = Model(open_store, clock, choose)
        for action in choose.choices(list(STEPS), STEPS.values(), k=400):
            model.step(action)


@pytest.mark.parametrize("policy", POLICIES)
def test_threads_that_overfill_every_tier_never_get_a_wrong_byte(serve, policy):
    daemon = serve(dram={"capacity": 24 * BLOCK, "policy": policy}, disk={"capacity": "6MiB", "policy": policy})

    def work(seed):
        choose, hits = random.Random(seed), 0
        for _ in range(150):
            cache = choose.choice(caches)
            path = tuple(choose.choices(range(2), k=choose.randint(1, 9)))
            tokens, kv, action = path_tokens(path), path_kv(cache.layout, path), choose.random()
            if action < 0.45:
                cache.store(tokens, kv)
            elif action < 0.9:
                hits += load_exact(cache, tokens, kv).tokens
            elif action < 0.99:
                cache.evict(tokens, choose.choice([None, "dram", "disk"]))
            else:
                cache.clear()
        return hits

    with (
        tierstore.connect(daemon.address, timeout=30) as client,
        tierstore.connect(daemon.address, timeout=30, transport="stream") as far,
    ):
        caches = [each.cache("m", layout) for each in (client, far) for layout in (LAYOUT, ODD)]
        with ThreadPoolExecutor(6) as threads:
            assert all(threads.map(work, range(6)))
        client.flush()
        eventually(lambda: leased(client) == 0)
        stats = client.stats()
        assert stats["tiers"]["disk"]["hit_tokens"] > 0
        assert (stats["corrupt_blocks"], stats["disk_errors"], client.failures, far.failures) == (0, 0, 0, 0)
        client.clear("m")
        whole = list(range(24 * 64))
        assert (
            caches[0].store(whole, noise(LAYOUT, len(whole))).tokens
            == client.stats()["tiers"]["dram"]["tokens"]
            == len(whole)
        )
    assert "Traceback" not in daemon.log.read_text()
