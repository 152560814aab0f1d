"""vLLM's connector interface, passed on to the scheduler's side or a worker's."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole, SupportsHMA
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from tierstore.engines.vllm.messages import Jobs, Report, Shards
from tierstore.engines.vllm.metrics import Prometheus, Stats
from tierstore.engines.vllm.options import Options, refuse_inexact_modes
from tierstore.engines.vllm.pages import find_parts
from tierstore.engines.vllm.reloads import Reloads
from tierstore.engines.vllm.scheduler import Scheduler
from tierstore.engines.vllm.worker import Worker


class TierstoreConnector(KVConnectorBase_V1, SupportsHMA):
    """Every load is asynchronous: after a synchronous one has failed, the engine has already computed from garbage."""

    _scheduler: Scheduler
    _worker: Worker

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = Options.read(self._kv_transfer_config.kv_connector_extra_config)
        refuse_inexact_modes(vllm_config, kv_cache_config)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: VllmConfig, metric_types: Any, labelnames: list[str], per_engine_labelvalues: Any
    ) -> Prometheus:
        return Prometheus(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def get_kv_connector_stats(self) -> Stats | None:
        news = self._scheduler.news() if self.role == KVConnectorRole.SCHEDULER else None
        return Stats(news) if news else None

    def shutdown(self) -> None:
        for side in ("_scheduler", "_worker"):
            if hasattr(self, side):
                getattr(self, side).close()

    # In the scheduler

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Shards]) -> None:
        if not hasattr(self, "_scheduler"):  # It comes again after a sleep, unchanged.
            workers = list(metadata.values())
            self._scheduler = Scheduler(self._vllm_config, self._options, self._kv_cache_manager, workers)

    def on_new_request(self, request: Request) -> None:
        self._scheduler.arrived(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.matched(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def get_external_cache_hit_sources(self, request: Request, num_external_tokens: int) -> dict[CacheHitSource, int]:
        disk = num_external_tokens and min(num_external_tokens, self._scheduler.disk_tokens(request))
        sources = {CacheHitSource.HOST: num_external_tokens - disk, CacheHitSource.DISK: disk}
        return {source: tokens for source, tokens in sources.items() if tokens}

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Jobs:
        return self._scheduler.jobs(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.heard(connector_output.kv_connector_worker_meta, connector_output.finished_recving or set())

    def request_finished(self, request: Request, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        """Under a key of its own, because a proxy may pass one response's parameters to the next request."""
        result = self._scheduler.finished(request)
        return False, result and {"tierstore_result": result}

    request_finished_all_groups = request_finished

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.holds_pages

    def has_pending_push_work(self) -> bool:
        """Reports and metrics travel only with steps, so an idle engine must take some."""
        return self._scheduler.holds_pages or self._scheduler.has_news

    def reset_cache(self) -> bool:
        return self._scheduler.reset()

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.shutdown()
        parts = find_parts(self._vllm_config, self._kv_cache_config, kv_caches, get_tensor_model_parallel_rank())
        share = self._vllm_config.cache_config.gpu_memory_utilization or 1  # Without one, vLLM fills the card.
        self._worker = Worker(self._options, parts, Reloads(self._vllm_config, kv_caches), share)

    def get_handshake_metadata(self) -> Shards:
        return self._worker.shards()

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.load(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        """All layers are saved together, after the step."""

    def wait_for_save(self) -> None:
        self._worker.save(self._get_connector_metadata())

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        return None, self._worker.ended_loads()

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.report()
