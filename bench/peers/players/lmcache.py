"""LMCache's server, through the two adapters that its vLLM connector uses, with 16-token pages."""

import json
import sys
import time
from itertools import count
from pathlib import Path

import torch
import zmq
from lmcache.integration.vllm import vllm_multi_process_adapter as adapter
from lmcache.v1.multiprocess.token_codec import pack_token_ids

from bench.peers.player import Player, free_port, uncache, wait_until
from bench.peers.work import PAGE_TOKENS, Work, files_under


class LMCache(Player):
    """`copier` is "engine" or "lmcache": which process copies through shared memory. Over `tcp`, bytes go in gRPC."""

    def __init__(
        self, work: Work, directory: Path, copier: str = "engine", tcp: bool = False, direct: bool = False
    ) -> None:
        super().__init__(work, directory)
        port, mode = free_port(), f"{copier}_driven"
        options = ["--host", "127.0.0.1", "--port", port, "--supported-transfer-mode", mode, "--disable-observability"]
        options += ["--l1-size-gb", work.capacity / 2**30, "--no-l1-use-lazy", "--eviction-policy", "LRU"]
        options += ["--chunk-size", work.chunk]
        if tcp:
            options += ["--transport", "grpc"]
        elif copier == "engine":
            options += ["--shm-name", f"bench{port}"]
        if work.disk:
            disk = {"type": "fs_native", "base_path": str(directory), "use_odirect": direct}
            options += ["--l2-adapter", json.dumps(disk)]
        self.serve([sys.executable, "-m", "lmcache.v1.multiprocess.server", *options], port)

        url = f"{'grpc' if tcp else 'tcp'}://127.0.0.1:{port}"
        common = (zmq.Context(), "bench", PAGE_TOKENS, adapter.ParallelStrategy(False, 1, 0, 1, 1, 1))
        config = {"lmcache.mp.mp_transfer_mode": mode, "lmcache.mp.nonblocking_lookup_status": False}
        self._scheduler = adapter.LMCacheMPSchedulerAdapter([url], *common, extra_config=config)
        self._worker = adapter.LMCacheMPWorkerAdapter(url, *common, extra_config=config)
        layers, *shape = work.paged_shape()
        pool = {f"layer.{i}": torch.zeros(shape, dtype=torch.bfloat16) for i in range(layers)}
        self._worker.register_kv_caches(pool, layout_hints={"kv_layout": "NHD"})
        self.use(*(layer.view(torch.uint16).numpy()[:, 1:] for layer in pool.values()))
        self._pages, self._requests = [work.page_numbers().tolist()], map(str, count())
        self._request, self._locked = next(self._requests), False

    def _move(self, submit, packed: bytes) -> None:
        operation = adapter.LoadStoreOp(packed, self._pages, 0, self.work.tokens)
        submit(self._request, operation, self._worker.create_recorded_event())

    def store(self) -> int:
        self._move(self._worker.submit_store_request, pack_token_ids(self.tokens))
        return self.work.tokens * self._worker.store_futures.pop(self._request).result(60)

    def lookup(self) -> int:
        self._packed, self._locked = pack_token_ids(self.tokens), True
        self._scheduler.maybe_submit_lookup_request(self._request, self._packed)
        while (tokens := self._scheduler.check_lookup_result(self._request)) is None:
            time.sleep(self.work.disk * 1e-3)  # Polling hard would take a core from its disk reads.
        return tokens

    def load(self) -> int:
        """LMCache loads only what a lookup has locked."""
        tokens, self._locked = self.lookup(), False
        self._move(self._worker.submit_retrieve_request, self._packed)
        return tokens * self._worker.retrieve_futures.pop(self._request)[0].result(60)

    lookup_and_load = load

    def tidy(self) -> None:
        if self._locked:
            self._scheduler.free_lookup_locks(self._packed, 0, self.work.tokens, self._request)
        self._scheduler.end_session(self._request)
        self._scheduler.cleanup_lookup_result(self._request)
        self._request, self._locked = next(self._requests), False
        adapter.send_ping(next(iter(self._scheduler.req_clients.values())), 60)

    def forget(self) -> None:
        self._worker.req_client.clear(force=True).result(60)

    def chill(self) -> None:
        def written() -> bool:
            files = [file for file in files_under(self.directory) if file.suffix == ".data"]
            return len(files) == self.work.tokens // self.work.chunk

        wait_until(written)
        uncache(files_under(self.directory))
        self.forget()
