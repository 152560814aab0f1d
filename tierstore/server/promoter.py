"""The HBM pools, and promotion into them from DRAM."""

import logging
import threading

import numpy as np

from tierstore.config import format_size
from tierstore.copy import cuda
from tierstore.copy.segments import scattered
from tierstore.core.index import leading
from tierstore.core.prompt import Prompt
from tierstore.core.tier import Lease
from tierstore.server.errands import Errands
from tierstore.server.state import State
from tierstore.tiers.hbm import CONTEXT_BYTES, DEFAULT_SHARE, Pool

log = logging.getLogger("tierstore")


class Promoter:
    """Promotes on one thread, and so on one stream of its own for each GPU. `_making` guards `_pools`."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._pools: dict[str, Pool] = {}
        self._making = threading.Lock()
        self._errands = Errands("tierstore-promote")

    def pool(self, uuid: str, caller_share: float) -> Pool | None:
        """The pool on a GPU, made on first request. None if it cannot be made: DRAM then serves that GPU.

        What is free now says little, because an engine allocates for its largest batch only when that comes.
        """
        with self._making:
            if uuid not in self._pools and (gpu := cuda.find_gpu(uuid)):
                size = self._state.config.hbm.capacity or int(gpu.memory_bytes * DEFAULT_SHARE)
                if caller_share and size + CONTEXT_BYTES > (1 - caller_share) * gpu.memory_bytes:
                    message = "no HBM pool of %s on GPU %d, so DRAM serves it: its engine may use %.0f%% of its memory"
                    log.info(message, format_size(size), gpu.index, 100 * caller_share)
                    return None
                try:
                    self._pools[uuid] = Pool.create(gpu, size)
                except cuda.CudaError as error:
                    log.warning("no HBM pool of %s on GPU %d: %s", format_size(size), gpu.index, error)
                    return None
                log.info("HBM pool of %s on GPU %d", format_size(size), gpu.index)
                self._state.arena.warm(gpu)
                with self._state.lock:
                    self._state.ledger.add_gpu(uuid, size, self._state.config.hbm)
            return self._pools.get(uuid)

    def submit(self, prompt: Prompt, uuid: str) -> None:
        """Copy a prompt's whole units upward, later. If too many prompts wait, this one's next use will do it."""
        if uuid in self._pools:
            self._errands.submit(self._promote, prompt, uuid)

    def _promote(self, prompt: Prompt, uuid: str) -> None:
        state, ledger, pool = self._state, self._state.ledger, self._pools[uuid]
        size, block_tokens = prompt.owner.namespace.block_bytes, prompt.owner.namespace.block_tokens
        with state.change():
            tier, rows = ledger.hbm[uuid], ledger.rows(prompt, 0, prompt.length)
            most = ledger.room(tier, prompt.owner.namespace.tenant) // size
            rows = rows[: tier.admits(min(leading(ledger.dram.holds(rows)), most), block_tokens)]
            blocks = np.flatnonzero(~tier.holds(rows))
            head = Lease(tier, rows[tier.holds(rows)])
            places = ledger.reserve(tier, len(blocks), size, prompt.owner.namespace.tenant)
            head.release()
            if len(places) < len(blocks):
                blocks = blocks[blocks < tier.admits(int(blocks[len(places)]), block_tokens)]
                tier.space.give(places[len(blocks) :], size)
                places = places[: len(blocks)]
            source = Lease(ledger.dram, rows[blocks])
            origin = ledger.dram.space.extents(ledger.dram.where[source.rows], size)
            target = scattered(pool.address, tier.space.extents(places, size))
        copied = False
        try:
            state.arena.prepare(origin, pool.gpu)
            pool.gpu.copy(target.plan(state.arena.address, origin, load=True), over_pcie=True)
            copied = True
        except cuda.CudaError as error:
            state.warn("cannot promote to HBM: %s", error)
        finally:
            with state.change():
                good = source.intact() & copied
                ledger.promote(tier, prompt, blocks[good], source.rows[good], places[good])
                tier.space.give(places[~good], size)
                source.release()

    def close(self) -> None:
        self._errands.close()
        self._pools.clear()
