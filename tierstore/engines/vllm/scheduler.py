"""The scheduler's side: follows each request from its lookup, through its load, to its saves."""

import logging
import math
import time
from collections import Counter
from concurrent.futures import wait
from dataclasses import replace
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import get_reusable_prefix_length
from vllm.v1.request import Request, RequestStatus

from tierstore.engines.vllm.asks import read_ask
from tierstore.engines.vllm.errands import Errand, Errands
from tierstore.engines.vllm.finder import PATIENCE_SECONDS, Finder, Group, Query, Shortfall
from tierstore.engines.vllm.identity import Adapters, model_scope
from tierstore.engines.vllm.keys import RequestKeys
from tierstore.engines.vllm.messages import Jobs, Load, Report, Run, Shards
from tierstore.engines.vllm.options import Options
from tierstore.engines.vllm.saver import Saver, Source
from tierstore.engines.vllm.track import Track
from tierstore.errors import Unavailable
from tierstore.keys import SPAN_TOKENS

log = logging.getLogger("tierstore")

_STEP_WAIT_SECONDS = 0.005  # For all of a step's lookups. Most end sooner, and passing one over costs it a step.
_FRESH_SECONDS = 1
_FIRST_PREFILL_RATE = 1000  # Tokens a second, until a prefill has been timed
_TIMED_TOKENS = 256  # A shorter prefill is mostly fixed costs


class Scheduler:
    """All state belongs to the engine's scheduling thread."""

    def __init__(self, config: VllmConfig, options: Options, cache: KVCacheManager, workers: list[Shards]) -> None:
        self._config, self._options, self._cache = config, options, cache
        managers = cache.coordinator.single_type_managers
        self._groups = [
            Group(
                manager.block_size,
                manager.get_num_skipped_tokens,
                isinstance(manager, MambaManager),
                list(dict.fromkeys(shard for worker in workers for shard in worker.groups[index])),
            )
            for index, manager in enumerate(managers)
        ]
        sizes = [group.block_tokens for group in self._groups]
        self._unit, self._alignment = math.gcd(*sizes), math.lcm(*sizes)
        self._lookahead = config.num_hash_lookahead_tokens
        # A window or a state is loaded for one end alone, so half of such a load is of no use.
        self._resumes_anywhere = len(managers) == 1 and isinstance(managers[0], FullAttentionManager)
        self._scope = model_scope(config, options)
        self._client = options.connect()
        self._client.blocks(self._scope.namespace(self._groups[0].shards[0]))  # Slow only the first time
        self._finder = Finder(self._client, Adapters(config, options), self._groups, self._alignment)
        self._saver = Saver(cache, self._groups, len(workers))
        self._errands = Errands(self._client, self._groups, options.timeout)
        self._tracks: dict[str, Track] = {}
        self._loads: list[Load] = []
        self._wait_left = _STEP_WAIT_SECONDS
        self._token_seconds: float | None = None
        self._doubtful_steps = 0
        self._events: Counter[str] = Counter()
        self._told_failures: Counter[str] = Counter()
        self._told_transport: str | None = None

    # Finding

    def arrived(self, request: Request) -> None:
        if request.resumable:  # A streaming session rewrites its tokens.
            self._events["request_bypassed"] += 1
            return
        keys, (ask, error) = RequestKeys(request, self._unit, self._lookahead), read_ask(request.kv_transfer_params)
        track = self._tracks[request.request_id] = Track(request, keys, ask, error)
        local = self._cache.get_num_cached_tokens(request)
        self._look(track, local - local % self._alignment)
        if error:
            self._events["ask_failed"] += 1
        elif ask.needs_errand:
            end = get_reusable_prefix_length(request.num_tokens, self._lookahead, self._alignment)
            if points := ask.control.breakpoints:
                end = min(end, points[-1][0] - points[-1][0] % self._alignment)
            errand = Errand(ask, request.cache_salt, track.lookup, self._keys(track, end), end)
            track.errand = errand, self._errands.before(errand), time.monotonic() + self._options.timeout

    def _keys(self, track: Track, end: int) -> list[bytes]:
        return [track.keys.up_to(end, group.block_tokens) for group in self._groups]

    def _look(self, track: Track, local: int) -> None:
        request, end = track.request, 0
        track.local, track.asked, track.lookup = local, time.monotonic(), None
        if reads := self._config.kv_transfer_config.is_kv_consumer and not request.skip_reading_external_kv:
            end = get_reusable_prefix_length(request.num_tokens, self._lookahead, self._alignment)
        if not self._finder.stalled:
            tokens = request.num_tokens if reads else 0  # Without a length, the daemon counts no request.
            keys, announce, track.announced = self._keys(track, end), not track.announced, True
            query = Query(self._scope, request.lora_request, keys, local, end, tokens, announce)
            track.lookup = self._finder.submit(query)

    def matched(self, request: Request, local: int) -> int | None:
        """The tokens that can be loaded after the engine's own hit, or None while that is not known."""
        if not (track := self._tracks.get(request.request_id)):
            return 0
        now = time.monotonic()
        if track.errand and not track.errand[1].done() and now < track.errand[2] and not self._finder.stalled:
            return None
        if local != track.local or (track.passed_over is None and now - track.asked > _FRESH_SECONDS):
            self._look(track, local)
        if track.lookup and not track.lookup.done() and not self._finder.stalled:
            wait([track.lookup], max(0, self._wait_left))
            self._wait_left -= time.monotonic() - now
            track.passed_over = track.passed_over or now
            if not track.lookup.done() and now - track.passed_over < PATIENCE_SECONDS:
                return None
        track.passed_over = None
        return 0 if request.has_failed_kv_load else max(0, track.match.end - local)

    def disk_tokens(self, request: Request) -> int:
        return self._tracks[request.request_id].match.disk_tokens

    # Loading

    def allocated(self, request: Request, blocks: KVCacheBlocks, tokens: int) -> None:
        if not (track := self._tracks.get(request.request_id)):
            return
        track.running, track.saved, track.prefill = False, 0, None
        if track.read is None and not track.miss:
            track.miss = track.match.miss if track.match.scope else Shortfall("unavailable", track.local)
        if not tokens:
            if not track.match.scope:
                self._events["request_bypassed" if track.lookup and track.lookup.done() else "lookup_late"] += 1
            return
        end, runs = track.local + tokens, []
        for index, (group, table) in enumerate(zip(self._groups, blocks.blocks, strict=True)):
            # The null page stands in for the head of a window that the engine does not keep.
            if pages := [table[at].block_id for at in group.span(track.local, end) if not table[at].is_null]:
                keys = track.keys.up_to(end, group.block_tokens)
                runs.append(Run(index, keys, end // group.block_tokens - len(pages), pages))
        rate = self._options.prefill_tokens_per_second
        seconds = tokens / rate if rate else tokens * (self._token_seconds or 1 / _FIRST_PREFILL_RATE)
        assert track.match.scope
        self._loads.append(Load(request.request_id, track.match.scope, track.ask.control, runs, seconds))
        track.loading = end

    def heard(self, report: Report | None, loaded: set[str]) -> None:
        if report:
            self._saver.ended(report.saves)
            self._events += report.events
            for name, short in report.short:
                if (track := self._tracks.get(name)) and track.loading is not None and short.token < track.loading:
                    track.loading, track.miss = short.token, short if track.read is None else track.miss
        for name in loaded:
            if (track := self._tracks.get(name)) and track.loading is not None:
                if track.loading < track.request.num_computed_tokens:
                    self._fall_back(track, track.loading)
                track.loading = None

    def _fall_back(self, track: Track, reached: int) -> None:
        """Have the engine compute what a load did not bring.

        Reporting a failed load would fail the request under vLLM's default policy, which a connector cannot change
        from inside a MultiConnector. So this does what the policy "recompute" does, before the request is resumed.
        """
        request = track.request
        self._events["load_short"] += 1
        if self._resumes_anywhere and reached:
            request.num_computed_tokens = reached = max(reached, track.local)
            self._cache.record_blocks_for_zeroing(request.request_id, reached)
            if request.prefill_stats and not request.num_preemptions:
                request.prefill_stats.set(request.num_prompt_tokens, track.local, reached - track.local)
        else:
            request.num_computed_tokens, request.has_failed_kv_load = 0, True
            self._cache.free(request)

    # Saving

    def jobs(self, step: SchedulerOutput) -> Jobs:
        # Another connector's synchronous load may have failed, and that is known only from the step's output.
        self._doubtful_steps = self._config.max_concurrent_batches if step.has_sync_kv_loads else self._doubtful_steps
        states = step.kv_connector_block_state.boundary_state_offloads
        for name, tokens in step.num_scheduled_tokens.items():
            if track := self._tracks.get(name):
                self._scheduled(track, tokens, states.get(name, []))
        self._doubtful_steps = max(0, self._doubtful_steps - 1)
        self._wait_left = _STEP_WAIT_SECONDS
        loads, self._loads = self._loads, []
        return Jobs(loads, self._saver.take(), self._scope.resets)

    def _scheduled(self, track: Track, tokens: int, states: list[tuple[int, int, int]]) -> None:
        request = track.request
        if track.read is None:
            track.read = request.num_computed_tokens
        if not track.running:
            track.running, track.unproven = True, request.num_tokens if self._doubtful_steps else 0
            track.prefill = (time.monotonic(), request.num_tokens - request.num_computed_tokens, request.num_tokens)
        self._time_prefill(track)
        computed = request.num_computed_tokens + tokens
        end = self._storable(track, computed)
        if (end <= track.saved and not states) or not (source := self._source(track)):
            return
        for group, page, boundary in states:
            # With drafts, a generated token's state is whole only once the step's drafts are judged.
            if boundary <= request.num_prompt_tokens or not self._config.speculative_config:
                self._saver.state(source, group, page, boundary)
        # Generated tokens go a span at a time, or sooner if a window is about to leave them behind.
        leaving = any(not group.recurrent and group.unneeded(computed) > track.saved for group in self._groups)
        if end > track.saved and (track.prefill or leaving or not track.saved or end - track.saved >= SPAN_TOKENS):
            self._saver.attention(request.request_id, source, track.saved, end)
            track.saved = track.written = end

    def finished(self, request: Request) -> dict[str, Any] | None:
        track = self._tracks.pop(request.request_id, None)
        if not track or not track.running or request.status == RequestStatus.FINISHED_ERROR:
            return None
        self._time_prefill(track)
        end = self._storable(track, request.num_computed_tokens - request.num_in_flight_tokens)
        if end and (source := self._source(track)):
            if end > track.saved:  # From the first block, which mends what the store has lost since
                self._saver.attention(request.request_id, source, 0, end)
                track.written = end
            if end > request.num_prompt_tokens:
                self._saver.last_state(request.request_id, source, end)
        result = track.result()
        if track.errand and result.get("pending"):
            self._errands.after(track.errand[0], self._saver.all_ended())
        return result

    def _storable(self, track: Track, computed: int) -> int:
        """The tokens in whole blocks that no rejected draft can change, as far as the request wants them stored."""
        blocks = max(0, min(computed, track.request.num_tokens - self._lookahead)) // self._alignment
        return track.ask.control.blocks_to_store(blocks, self._alignment) * self._alignment

    def _source(self, track: Track) -> Source | None:
        wanted = self._config.kv_transfer_config.is_kv_producer and track.request.num_tokens > track.unproven
        scope = None if track.ask.no_store else track.match.scope
        return Source(scope, track.keys, track.ask.control) if scope and wanted and self._transport() else None

    def _time_prefill(self, track: Track) -> None:
        if track.prefill and track.request.num_tokens > track.prefill[2]:
            (began, tokens, _), track.prefill = track.prefill, None
            if tokens >= _TIMED_TOKENS:
                seconds = (time.monotonic() - began) / tokens
                self._token_seconds = 0.8 * (self._token_seconds or seconds) + 0.2 * seconds

    # The whole

    @property
    def holds_pages(self) -> bool:
        return self._saver.busy

    @property
    def has_news(self) -> bool:
        return self._transport() != self._told_transport

    def _transport(self) -> str:
        return "" if self._finder.stalled else self._client.transport or ""

    def news(self) -> dict[str, Any] | None:
        failures = Counter(call_failed=self._client.failures, ask_failed=self._errands.failures)
        self._events += failures - self._told_failures
        self._told_failures = failures
        if not self._events and not self.has_news:
            return None
        events, self._events, self._told_transport = self._events, Counter(), self._transport()
        return {"transport": self._told_transport, "events": dict(events)}

    def reset(self) -> bool:
        """A reset is how vLLM says that its weights may have changed."""
        self._scope = replace(self._scope.private("a reset may mean new weights"), resets=self._scope.resets + 1)
        for track in self._tracks.values():
            track.lookup, track.asked, track.passed_over = None, -math.inf, None
        try:
            self._client.clear(model=self._scope.model)
        except Unavailable as error:
            log.warning("the model's KV was not cleared, so reset again when the daemon is back: %s", error)
            return False
        return True

    def close(self) -> None:
        self._errands.close()
        self._finder.close()
        self._client.close()
