"""A worker's side: copies between its pages and the store, on background threads."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic

import torch

from tierstore.client.blocks import Blocks
from tierstore.copy import cuda
from tierstore.engines.vllm.finder import Shortfall
from tierstore.engines.vllm.messages import Jobs, Load, Report, Run, Save, Shards
from tierstore.engines.vllm.options import Options
from tierstore.engines.vllm.pages import Part
from tierstore.engines.vllm.reloads import Reloads
from tierstore.keys import KEY_BYTES

log = logging.getLogger("tierstore")

_THREADS = "tierstore-vllm-copy"
_SLICE_BYTES = 32 << 20  # A load that may be slow looks at the clock after so many bytes
_GRACE_SECONDS = 0.25  # The fixed costs of a load, which say nothing of its speed


def _not_an_outage(record: logging.LogRecord) -> bool:
    """The scheduler logs an outage, so that the log has it once and not once for each worker."""
    return not (threading.current_thread().name.startswith(_THREADS) and record.getMessage().startswith("tierstore at"))


class Worker:
    """All state belongs to the model's thread. A copy thread gets a job, and answers through its future."""

    def __init__(self, options: Options, groups: list[list[Part]], reloads: Reloads, gpu_share: float) -> None:
        self._groups, self._timeout, self._reloads = groups, options.timeout, reloads
        self._gpu = next((part.first_page.gpu for parts in groups for part in parts), None)
        if self._gpu is not None:
            cuda.gpu(self._gpu)  # Without CuPy, fail at the start and not at each copy.
        log.addFilter(_not_an_outage)
        self._loaders = ThreadPoolExecutor(2, _THREADS, self._use_own_gpu)
        self._saver = ThreadPoolExecutor(1, _THREADS, self._use_own_gpu)  # One keeps a prompt's blocks in order.
        self._client = self._saver.submit(options.connect, gpu_share).result()
        for part in (part for parts in groups for part in parts):
            self._client.blocks(part.shard)  # Compiles the copier before the first request needs it
        self._loads: dict[str, Future[Shortfall | None]] = {}
        self._saves: dict[int, Future[bool]] = {}
        self._report, self._failures = Report(), 0

    def _use_own_gpu(self) -> None:
        """A new thread starts on GPU 0, where a context of this process would take memory that rank 0 counts on."""
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)

    def shards(self) -> Shards:
        return Shards([[part.shard for part in parts] for parts in self._groups])

    def load(self, jobs: Jobs) -> None:
        ready = self._after_queued_work() if jobs.loads else None
        for load in jobs.loads:
            self._loads[load.request] = self._loaders.submit(self._load, load, ready, monotonic())

    def save(self, jobs: Jobs) -> None:
        self._reloads.resets = jobs.resets
        ready = self._after_queued_work() if jobs.saves else None
        for save in jobs.saves:
            self._saves[save.number] = self._saver.submit(self._save, save, ready, monotonic())

    def _after_queued_work(self) -> "torch.cuda.Event | None":
        """A save must follow the kernels that write its pages, and a load those of the pages' last owner."""
        if self._gpu is None:
            return None
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self._gpu))
        return event

    def ended_loads(self) -> set[str]:
        """Those that fell short are in the next report, which vLLM sends in the same message."""
        ended = {request for request, future in self._loads.items() if future.done()}
        for request in ended:
            future = self._loads.pop(request)
            if error := future.exception():
                log.error("tierstore: a load failed, and its tokens will be computed", exc_info=error)
            if short := Shortfall("unavailable", 0) if error else future.result():
                self._report.short.append((request, short))
        return ended

    def report(self) -> Report | None:
        report, self._report = self._report, Report()
        for number in [number for number, future in self._saves.items() if future.done()]:
            future = self._saves.pop(number)
            if error := future.exception():
                log.error("tierstore: a save failed", exc_info=error)
            if error or not future.result():
                report.events["save_dropped"] += 1
            report.saves.append(number)
        if failed := self._client.failures - self._failures:
            self._failures += failed
            report.events["call_failed"] += failed
        return report if report.saves or report.short or report.events else None

    def _load(self, load: Load, ready: "torch.cuda.Event | None", queued: float) -> Shortfall | None:
        """Return None if all arrived."""
        if self._reloads.outdate(load.scope):
            return Shortfall("unavailable", 0)
        if ready:
            ready.synchronize()
        began, copied = monotonic(), 0
        total = sum(len(run.pages) * self._bytes(run) for run in load.runs)
        for run in load.runs:
            for at, end in self._slices(load, run):
                now, parts = monotonic() - _GRACE_SECONDS, self._groups[run.group]
                size = parts[0].shard.block_tokens
                if now > min(began + load.prefill_seconds * copied / total, queued + load.prefill_seconds):
                    return Shortfall("unavailable", at * size)
                pages, keys = run.pages[at - run.start : end - run.start], run.keys[: end * KEY_BYTES]
                hits = (
                    self._blocks(load, part).load(keys, part.segments(pages), at, control=load.control)
                    for part in parts
                )
                hit = min(hits, key=lambda hit: hit.tokens)
                if hit.tokens < len(pages) * size:
                    return Shortfall(hit.miss.reason if hit.miss else "unavailable", at * size + hit.tokens)
                copied += len(pages) * self._bytes(run)
        return None

    def _slices(self, load: Load, run: Run) -> Iterator[tuple[int, int]]:
        """What is in shared memory goes in one call. A disk or a network may be slower than prefill."""
        if not (parts := self._groups[run.group]):
            return
        step, end = len(run.pages), run.start + len(run.pages)
        held = (self._blocks(load, part).lookup(run.keys, run.start) for part in parts)
        if self._client.transport != "shm" or any(hit.tiers.get("disk") or hit.tiers.get("shared") for hit in held):
            step = max(1, _SLICE_BYTES // self._bytes(run))
        for at in range(run.start, end, step):
            yield at, min(at + step, end)

    def _blocks(self, job: Load | Save, part: Part) -> Blocks:
        return self._client.blocks(job.scope.namespace(part.shard))

    def _bytes(self, run: Run) -> int:
        return sum(part.shard.block_bytes for part in self._groups[run.group])

    def _save(self, save: Save, ready: "torch.cuda.Event | None", queued: float) -> bool:
        """Return whether it was handed to the store. A late save gives way, because it holds the engine's pages."""
        if (
            monotonic() - queued > self._timeout
            or self._reloads.outdate(save.scope)
            or not save.scope.adapter_unchanged()
        ):
            return False
        if ready:
            ready.synchronize()
        failures = self._client.failures
        for run in save.runs:
            for part in (part for part in self._groups[run.group] if part.writes):
                blocks = self._blocks(save, part)
                held = blocks.lookup(run.keys, run.start).tokens // part.shard.block_tokens
                if self._client.failures != failures:
                    return False
                # Even with nothing to add, this is a use of the prefix, which keeps it from expiring.
                blocks.store(
                    run.keys, part.segments(run.pages[held:]), run.start + held, wait=False, control=save.control
                )
        return self._client.failures == failures

    def close(self) -> None:
        """Copies end before the pages go."""
        self._loaders.shutdown(cancel_futures=True)
        self._saver.shutdown()
        self._client.close()
