"""What decides KV besides the prompt: the weights, the engine's settings and the adapter."""

import hashlib
import json
import logging
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import vllm
from huggingface_hub import snapshot_download
from vllm.config import ModelConfig, VllmConfig

from tierstore.engines.fingerprint import of_files
from tierstore.engines.vllm.options import Options
from tierstore.keys import Namespace

log = logging.getLogger("tierstore")

_FILE_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt", "sharded_state")
_WEIGHTS = (".safetensors", ".bin", ".pt")

# The settings that change KV, by the section of vLLM's config. Page layouts and KV scales come from the workers.
_SETTINGS = {
    "model_config": "dtype quantization quantization_config model_impl model_class_overrides disable_sliding_window"
    " convert code_revision",
    "cache_config": "cache_dtype kv_cache_dtype_skip_layers sliding_window_cache_dtype mamba_cache_dtype"
    " mamba_ssm_cache_dtype use_replayssm use_kda_recoverssm",
    "attention_config": "use_non_causal indexer_kv_dtype use_prefill_query_quantization",
    "parallel_config": "tensor_parallel_size pipeline_parallel_size",
    "load_config": "model_loader_extra_config",
    "speculative_config": "method parallel_drafting",
    "multimodal_config": "mm_processor_kwargs media_io_kwargs mm_encoder_attn_dtype mm_device_do_normalize"
    " video_pruning_rate video_pruning_method",
    "lora_config": "lora_dtype target_modules enable_embedding_modules enable_tower_connector_lora",
}


@dataclass(frozen=True)
class Scope:
    """The part of a namespace that all ranks and cache groups share."""

    model: str
    revision: str
    tenant: str
    adapter: str = ""
    adapter_files: tuple[Path, ...] = ()
    adapter_digest: str = ""
    resets: int = 0

    def namespace(self, shard: Namespace) -> Namespace:
        return replace(shard, model=self.model, revision=self.revision, tenant=self.tenant, adapter=self.adapter)

    def private(self, reason: str) -> "Scope":
        """For weights that may differ from their files: no other engine gets this one's KV, nor it theirs."""
        log.warning("tierstore: %s, so this engine shares no KV with others until it restarts", reason)
        return replace(self, revision=uuid.uuid4().hex)

    def adapter_unchanged(self) -> bool:
        """vLLM reads an adapter again whenever it has dropped it, so the files may change under a request."""
        return not self.adapter_files or of_files(self.adapter_files) == self.adapter_digest


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:32]


def model_scope(config: VllmConfig, options: Options) -> Scope:
    models = [config.model_config]
    draft = config.speculative_config and config.speculative_config.draft_model_config
    if draft and draft is not config.model_config:
        models.append(draft)
    if options.weights_id:
        weights, fresh = [options.weights_id], False
    else:
        files = [_weight_files(config, model) for model in models]
        weights = [of_files(some) for some in files]
        # A hub download comes after the start, and its files never change.
        local = [some for model, some in zip(models, files, strict=True) if Path(model.model).is_dir()]
        fresh = any(_changed_since_start(config, some) for some in local)
    revision = digest([vllm.__version__, weights, [_architecture(model) for model in models], _settings(config)])
    scope = Scope(f"vllm:{weights[0]}", revision, options.tenant)
    return scope.private("the model's files changed while it loaded") if fresh else scope


def _weight_files(config: VllmConfig, model: ModelConfig) -> list[Path]:
    load, source, files = config.load_config, model.model_weights or model.model, []
    if load.load_format in _FILE_FORMATS and (folder := _folder(source, model.revision, load.download_dir)):
        suffixes = [".pt"] if load.load_format == "pt" else _WEIGHTS
        found = (sorted(folder.rglob(f"*{suffix}")) for suffix in suffixes)
        files = next((some for some in found if any(file.parent == folder for file in some)), [])
    if not files or not folder:
        raise ValueError(
            f"TierstoreConnector cannot fingerprint {source} with --load-format {load.load_format}: "
            'set the option "weights_id" to a name that changes whenever the weights do'
        )
    return [*files, *folder.glob("*.index.json"), *(folder.glob("*.py") if model.trust_remote_code else ())]


def _folder(source: str, revision: str | None = None, cache: str | None = None) -> Path | None:
    if (path := Path(source).expanduser()).is_dir():
        return path.absolute()
    try:
        # vLLM downloads only the files that it needs, and no pattern asks for more.
        found = snapshot_download(source, revision=revision, cache_dir=cache, local_files_only=True, allow_patterns=[])
    except (OSError, ValueError):
        return None
    return Path(str(found))


def _changed_since_start(config: VllmConfig, files: list[Path]) -> bool:
    """Counts a folder that was swapped, and a link that was pointed elsewhere."""
    folders = {file.parent for file in files}
    links = {parent for folder in folders for parent in folder.parents if parent.is_symlink()}
    changed = max(max(path.stat().st_ctime_ns, path.lstat().st_ctime_ns) for path in (*files, *folders, *links))
    return changed >= int(config.instance_id)  # The time at which the engine read its arguments


def _architecture(model: ModelConfig) -> Any:
    def plain(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        keys = (key for key in value if key not in ("_name_or_path", "_commit_hash", "transformers_version"))
        return {str(key): plain(value[key]) for key in sorted(keys, key=str)}

    settings = plain(model.hf_config.to_dict())
    # LongRoPE picks its factors by the longest prompt that the engine takes.
    return [settings, model.max_model_len if "longrope" in str(settings) else None]


def _settings(config: VllmConfig) -> Any:
    media = config.model_config.multimodal_config
    sections = {name: media if name == "multimodal_config" else getattr(config, name) for name in _SETTINGS}
    values = {
        f"{name}.{key}": getattr(section, key)
        for name, section in sections.items()
        if section
        for key in _SETTINGS[name].split()
    }
    scales = media and media.mm_encoder_fp8_scale_path
    return [values, config.num_hash_lookahead_tokens, scales and of_files([Path(scales)])]


class Adapters:
    """Fingerprints of LoRA adapters. It reads files, and belongs to the lookup thread.

    vLLM does not say when it read an adapter, so the files stand for the weights in use only if they have not changed
    since the engine started.
    """

    def __init__(self, config: VllmConfig, options: Options) -> None:
        self._config, self._immutable = config, options.immutable_adapters
        self._first: dict[str, str | None] = {}  # By path: the digest first seen, or None once it is in doubt

    def scope(self, base: Scope, path: str, stacked_experts: bool) -> Scope | None:
        folder = _folder(path)
        files = [file for file in folder.iterdir() if file.suffix in _WEIGHTS] if folder else []
        if not folder or not files:
            return None
        files.append(folder / "adapter_config.json")
        found = of_files(files)
        if self._first.setdefault(path, found) is None:
            return None
        if self._first[path] != found or (not self._immutable and _changed_since_start(self._config, files)):
            log.warning("tierstore: the adapter at %s was written after the engine started, so it is not cached", path)
            self._first[path] = None
            return None
        return replace(base, adapter=digest([found, stacked_experts]), adapter_files=tuple(files), adapter_digest=found)
