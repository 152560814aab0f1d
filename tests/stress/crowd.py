"""Client processes that use one daemon at random, and check all that it returns."""

import logging
import mmap
import os
import random
import re
import tempfile
import time
import traceback
from dataclasses import replace

import numpy as np
import psutil

import tierstore
from tests.stress import forking
from tests.stress.prompts import NAMESPACES, Prompt

ACTIONS = {"store": 30, "load": 35, "demote": 10, "prefetch": 4, "touch": 2, "evict": 2, "flush": 8, "renew": 9}
ACTIONS |= {"name_anew": 2}
COUNTS = (
    "calls",
    "calls that missed in an outage",
    "bytes stored",
    "bytes loaded and checked",
    "blocks loaded from dram",
    "blocks loaded from disk",
    "flushed blocks checked after a kill",
    "named caches checked after a kill",
    "clears",
)
_SLOT = np.dtype([(name, np.int64) for name in (*COUNTS, "doing", "checked run", "signal")])
_TIMEOUT_SECONDS = 60  # A busy machine must not look like an outage.


def wait_until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.005)


class Crowd:
    """Every fourth client uses streams. Each writes only its own slot of shared memory, so any can be killed."""

    def __init__(self, address, size, seed, report, *, documents, pause=0.0, disk_bytes=0, prepare=None):
        """Prompts begin with one of `documents`. With `disk_bytes`, clients check after a restart what they flushed."""
        self.address, self.documents, self.pause, self.disk_bytes = address, documents, pause, disk_bytes
        self._seeds, self._report, self._prepare = random.Random(seed), report, prepare
        self.slots = np.frombuffer(mmap.mmap(-1, size * _SLOT.itemsize), _SLOT)
        self._shared = np.frombuffer(mmap.mmap(-1, 16), np.int64)
        self._findings = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.processes = [None] * size
        for number in range(size):
            self.start(number)

    def start(self, number):
        self.processes[number] = forking.fork(self._work, number, self._seeds.random())

    def _work(self, number, seed):
        logging.getLogger("tierstore").setLevel(logging.ERROR)
        os.nice(5)
        if self._prepare:
            self._prepare(self.slots[number])
        member = _Member(self, number, seed)
        while not self._shared[1]:
            try:
                member.step()
            except Exception as error:
                text = str(error) if isinstance(error, AssertionError) else traceback.format_exc()
                print(text, end="\0", file=self._findings, flush=True)
                time.sleep(0.1)

    @property
    def run(self):
        """Odd while a daemon is known to be up. It advances after each start, and before each kill."""
        return int(self._shared[0])

    def advance(self):
        self._shared[0] += 1

    def total(self, name):
        return int(self.slots[name].sum())

    def doing(self):
        """The calls under way."""
        return {list(ACTIONS)[action - 1] for action in self.slots["doing"].tolist() if action}

    def wait_for_checks(self):
        wait_until(lambda: (self.slots["checked run"] == self.run).all(), "every client to reach the new daemon")

    def members(self):
        return [psutil.Process(process.pid) for process in self.processes]

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self._shared[1] = 1
        for process in self.processes:
            process.join(0 if failure else _TIMEOUT_SECONDS)
            self._report.expect(failure or process.exitcode == 0, f"a client ended with status {process.exitcode}")
            process.kill()
            process.join()
        with self._findings:
            self._findings.seek(0)
            self._report.found += self._findings.read().split("\0")[:-1]
        self._report.tried.update({name: self.total(name) for name in COUNTS if self.total(name)})


class _Member:
    """One client object, for the life of its process."""

    def __init__(self, crowd, number, seed):
        self._crowd, self._slot, self._choose = crowd, crowd.slots[number], random.Random(seed)
        transport = "stream" if number % 4 == 3 else "shm"
        self._client = tierstore.connect(crowd.address, timeout=_TIMEOUT_SECONDS, transport=transport, required=False)
        self._kept = replace(NAMESPACES[1], revision=f"kept by {number}")
        self._renewed = replace(NAMESPACES[0], revision=f"renewed by {number}")
        self._blocks = {each: self._client.blocks(each) for each in (*NAMESPACES, self._kept, self._renewed)}
        self._generation = None  # Of the bytes in `_renewed`; None until a clear is confirmed
        self._name, self._named = f"named by {number}", []  # The prompts that the name may stand for
        self._promises = []  # A flushed prompt, its tokens, and the crowd's traffic before it was stored

    def step(self):
        if (run := self._crowd.run) % 2 and self._slot["checked run"] != run:
            self._check_after_restart(run)
        action, failures = self._choose.choices(list(ACTIONS), ACTIONS.values())[0], self._client.failures
        self._slot["doing"] = list(ACTIONS).index(action) + 1
        try:
            getattr(self, f"_{action}")(self._any_prompt())
            failed = self._client.failures > failures
        except tierstore.Unavailable:
            failed = True
        finally:
            self._slot["doing"] = 0
        self._slot["calls"] += 1
        self._slot["calls that missed in an outage"] += failed
        assert not (failed and run % 2 and run == self._crowd.run), f"a {action} failed while the daemon was up"
        time.sleep(self._crowd.pause * self._choose.uniform(0, 2))
        for _ in range(25 * failed):  # A few calls in each outage are enough.
            time.sleep(0 if self._crowd.run % 2 else 0.02)

    def _any_prompt(self):
        """A few documents are popular, and prompts on one document share a prefix."""
        document = int(self._crowd.documents * self._choose.random() ** 3)
        path = [document, 0, 0, *self._choose.choices(range(2), k=3)][: self._choose.randint(1, 6)]
        return Prompt(self._choose.choice(NAMESPACES), path)

    def _store(self, prompt):
        self._slot["bytes stored"] += prompt.size
        prompt.store(self._blocks[prompt.namespace], wait=self._choose.random() < 0.8)

    def _load(self, prompt):
        hit = prompt.load(self._blocks[prompt.namespace])
        self._slot["bytes loaded and checked"] += hit.tokens // 64 * prompt.namespace.block_bytes
        for tier in ("dram", "disk"):
            self._slot[f"blocks loaded from {tier}"] += hit.tiers.get(tier, 0) // 64
        return hit.tokens

    def _demote(self, prompt):
        self._blocks[prompt.namespace].evict(prompt.keys, "dram")

    def _prefetch(self, prompt):
        self._blocks[prompt.namespace].prefetch(prompt.keys)

    def _touch(self, prompt):
        self._blocks[prompt.namespace].touch(prompt.keys)

    def _evict(self, prompt):
        self._blocks[prompt.namespace].evict(prompt.keys, self._choose.choice([None, "disk"]))

    def _flush(self, _):
        """No one else stores this prompt, so what is held of it after the flush was held before."""
        prompt, run, traffic = Prompt(self._kept, [self._choose.random(), 0, 0]), self._crowd.run, self._traffic()
        self._store(prompt)
        self._client.flush()
        tokens = self._blocks[self._kept].lookup(prompt.keys).tokens
        if self._crowd.disk_bytes and run % 2 and run == self._crowd.run:
            self._promises.append((prompt, tokens, traffic))

    def _name_anew(self, _):
        """If the call fails, the name has its old prompt or the new one."""
        prompt = Prompt(self._kept, [self._choose.random(), 0])
        self._store(prompt)
        if self._named:
            self._named.append(prompt)
        try:
            self._blocks[self._kept].create_named(self._name, prompt.keys, "1h")
            self._named = [prompt]
        except (ValueError, tierstore.Unavailable) as error:
            if not re.search("store it|did not reach|no named cache", str(error)):  # It was evicted or cleared first.
                raise

    def _renew(self, prompt):
        """Use a namespace whose bytes change at each clear, as a model's do when its weights are replaced."""
        if self._generation is None or self._choose.random() < 0.3:
            self._generation = None
            self._blocks[self._renewed].clear()
            self._generation = self._choose.random()
            self._slot["clears"] += 1
        else:
            self._choose.choice([self._store, self._load])(self._renewed_prompt())

    def _renewed_prompt(self):
        return Prompt(self._renewed, [0] * 4, self._generation)

    def _traffic(self):
        return self._crowd.total("bytes stored") + self._crowd.total("bytes loaded and checked")

    def _is_due(self, traffic):
        """The disk may evict a block for room once it has had its fill of newer ones. Half of that is too early."""
        return self._traffic() - traffic < self._crowd.disk_bytes // 2

    def _check_after_restart(self, run):
        promises, self._promises = self._promises, []
        try:
            wait_until(self._is_served, "the client to reconnect")
            if self._generation is not None:
                self._load(self._renewed_prompt())
            if self._named and self._crowd.disk_bytes:
                listed = {each.name: each.tokens for each in self._client.list_named()}.get(self._name)
                held = any(self._load(prompt) == prompt.tokens == listed for prompt in self._named * 3)
                assert held, f"a named cache was lost, in run {run // 2}"
                self._slot["named caches checked after a kill"] += 1
            for prompt, tokens, traffic in promises:
                # Other clients' leases can leave a load no room in DRAM, so it has three tries.
                held = any(self._load(prompt) >= tokens for _ in range(3))
                assert held or not self._is_due(traffic), f"a flushed prompt was lost, in run {run // 2}"
                self._slot["flushed blocks checked after a kill"] += held * tokens // 64
        finally:
            self._slot["checked run"] = run

    def _is_served(self):
        failures = self._client.failures
        self._blocks[self._kept].lookup(b"")
        return self._client.failures == failures
