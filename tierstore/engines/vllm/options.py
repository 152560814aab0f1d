"""The connector's options, and the modes of vLLM that it refuses."""

from difflib import get_close_matches
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import KVCacheConfig

from tierstore.client.client import Client, connect

# Exact classes, because a subclass may keep other pages, or fill them from more than the prefix.
_SERVED = (
    managers.FullAttentionManager,
    managers.SinkFullAttentionManager,
    managers.SlidingWindowManager,
    managers.DFlashSlidingWindowManager,
    managers.ChunkedLocalAttentionManager,
    managers.MambaManager,
)


class Options(BaseModel):
    """The keys of `kv_connector_extra_config`."""

    model_config = ConfigDict(frozen=True, strict=True)

    address: str | None = None
    token: str | None = None
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    timeout: float = Field(default=2, gt=0)
    transport: Literal["auto", "shm", "stream"] = "auto"
    tenant: str = ""
    weights_id: str | None = Field(default=None, min_length=1)
    immutable_adapters: bool = False
    prefill_tokens_per_second: float | None = Field(default=None, gt=0)

    @classmethod
    def read(cls, given: dict[str, Any]) -> "Options":
        for key in given.keys() - cls.model_fields.keys():
            (nearest,) = get_close_matches(key, cls.model_fields, 1, 0)
            raise ValueError(f"TierstoreConnector has no option {key!r}: did you mean {nearest!r}?")
        try:
            return cls(**given)
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(f"TierstoreConnector's option {first['loc'][0]!r}: {first['msg']}") from None

    def connect(self, gpu_share: float = 1) -> Client:
        reach = self.model_dump(include={"address", "token", "tls_ca", "tls_cert", "tls_key", "timeout", "transport"})
        return connect(**reach, required=False, gpu_share=gpu_share)


def refuse_inexact_modes(config: VllmConfig, cache: KVCacheConfig) -> None:
    model, parallel, groups = config.model_config, config.parallel_config, cache.kv_cache_groups
    uncached = not config.cache_config.enable_prefix_caching
    media = model.multimodal_config
    modes = {
        f"the {current_platform.device_name} platform": not (current_platform.is_cuda() or current_platform.is_cpu()),
        "a model with no KV cache": not groups,
        "HiSparse": cache.hisparse_host_num_blocks is not None,
        "a diffusion model": model.is_diffusion,
        "a prefix-LM model": "prefixlm" in str(config.scheduler_config.scheduler_cls).lower(),
        "--decode-context-parallel-size above 1": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size above 1": parallel.prefill_context_parallel_size > 1,
        "--enable-fault-tolerance": parallel.enable_fault_tolerance,
        "--weight-transfer-config": config.weight_transfer_config,  # No connector is told of such an update.
        "--aux-output-config": config.aux_output_config.enabled,
        "Mamba layers with --no-enable-prefix-caching": cache.has_mamba_layers and uncached,
        # vLLM then numbers images where it would hash them, and the numbers repeat after a restart.
        "--mm-processor-cache-gb 0 with --no-enable-prefix-caching": (
            media and not media.mm_processor_cache_gb and uncached
        ),
    }
    for group in groups:
        name = group.manager_cls.__name__
        modes[f"layers under {name}"] = group.manager_cls not in _SERVED
        if not (group.prefix_cacheable and group.enable_kv_transfer):
            modes[f"layers under {name} that vLLM keeps out of its prefix cache"] = True
    if refused := [mode for mode, present in modes.items() if present]:
        raise ValueError(
            f"TierstoreConnector cannot serve {', or '.join(refused)} exactly: change that, or start without it"
        )
