"""The namespace: all that decides a page's bytes and is not in SGLang's hash of it.

That hash covers the tokens so far, images, `cache_salt`, `extra_key`, and a LoRA adapter's id.
"""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from fnmatch import fnmatch
from importlib.metadata import version
from typing import Any

from sglang.srt.arg_groups.arg_utils import namespace_of
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_context

from tierstore.engines.sglang import weights
from tierstore.engines.sglang.pages import Pages
from tierstore.keys import ITEM_BYTES, Namespace

# A setting in these groups counts unless it is known not to, so one that SGLang adds costs a miss at worst.
_GROUPS = ("model", "lora", "mm", "spec", "parallel", "exec.*")
_NEUTRAL = (
    *("exec.graph", "exec.overlap", "cpu_offload_gb", "offload_*"),
    *("*_port", "*_ports", "*_ip", "*_addr", "*_timeout", "*_socket", "*_dir", "*_ib_device", "*_worker_num"),
    *("node_rank", "nnodes", "dp_size", "load_balance_method", "ep_join_*", "pp_max_*", "pp_async_*"),
    *("revision", "*_revision", "model_checksum", "weight_loader_*", "*watermark*", "sampling_*", "grammar_*"),
    *("allow*_media_*", "media_url_*", "*_cache_size_mb", "max_*_loras", "modelopt_*_save_path", "*_export_path"),
)
# These count by the contents of their files.
_FILES = (
    "decrypted_config_file",
    "decrypted_draft_config_file",
    "kt_weight_path",
    "modelopt_checkpoint_restore_path",
    "quantization_param_path",
    "uno_lora_path",
)
_NEUTRAL_VARIABLES = re.compile(
    r"_(ADDR|API_KEY|DIR|HICACHE|HOST|ID|IP|LOG|LOGGING|PATH|PLUGINS|PORT|PROFILE|PROFILER|RANK|TIMEOUT|TRACE)(_|$)"
)
_FORMATS_READ_FROM_FILES = {
    *("auto", "bitsandbytes", "fastsafetensors", "gguf", "instanttensor", "layered", "mistral", "pt"),
    *("runai_streamer", "safetensors", "sharded_state"),
}


@dataclass(frozen=True)
class Identity:
    model: str
    revision: str
    adapter: str
    tenant: str
    dtype: str
    config: Any  # SGLang's HiCacheStorageConfig

    def namespace(self, pool: str, pages: Pages, *, replicated: bool) -> Namespace:
        """Tensor-parallel ranks share the namespace of a `replicated` pool."""
        config = self.config
        stage = config.pp_rank * config.attn_cp_size + config.attn_cp_rank
        return Namespace(
            model=self.model,
            revision=self.revision,
            adapter=self.adapter,
            tenant=self.tenant,
            # The dtype guides the disk codec, and only these pools are arrays of it.
            dtype=self.dtype if self.dtype in ITEM_BYTES and pool in ("kv", "swa") else "uint8",
            layout=f"sglang {pool} {self.dtype} {pages.layout}",
            block_bytes=pages.bytes,
            block_tokens=pages.tokens,
            rank=stage * config.tp_size + (0 if replicated else config.tp_rank),
            ranks=config.pp_size * config.attn_cp_size * config.tp_size,
        )


def identify(config: Any, tenant: str) -> Identity:
    """Of the server in this process, or raise ValueError if what it computes cannot be known."""
    args = get_context().resolved_server_args_dict()
    _refuse_unknown_weights(args)
    weights.watch()

    def fingerprint(source: str | None, revision: str | None = None) -> str | None:
        return source and weights.fingerprint(source, revision, args["download_dir"])

    groups = namespace_of(type(get_context().server_args))
    settings = {
        name: value
        for name, value in args.items()
        if _matches(groups.get(name, ""), _GROUPS) and not (_matches(name, _NEUTRAL) or groups[name] in _NEUTRAL)
    }
    settings |= {name: fingerprint(args[name]) for name in _FILES}
    settings |= {
        "model_path": None,
        "lora_paths": None,
        # A draft model's layers may be packed into the same pages.
        "speculative_draft_model_path": fingerprint(
            args["speculative_draft_model_path"], args["speculative_draft_model_revision"]
        ),
        "sglang": version("sglang"),
        "device": args["device"],
    }
    settings |= {
        name: value for name, value in os.environ.items() if hasattr(envs, name) and not _NEUTRAL_VARIABLES.search(name)
    }
    # The id of an adapter given at launch comes from its name and path alone. One loaded later gets a random id.
    adapters = {lora["lora_id"]: fingerprint(lora["lora_path"]) for lora in args["lora_paths"] or ()}
    return Identity(
        model=f"sglang:{fingerprint(args['model_path'], args['revision'])}",
        revision=_digest(settings),
        adapter=_digest(adapters) if adapters else "",
        tenant=tenant,
        dtype=config.model_name.rpartition("dtype_")[2],  # Only this name tells fp8 formats apart: pools say uint8.
        config=config,
    )


def _refuse_unknown_weights(args: dict[str, Any]) -> None:
    refused = {
        f"--{name.replace('_', '-')} {args[name]}": args[name] not in (None, *_FORMATS_READ_FROM_FILES)
        for name in ("load_format", "speculative_draft_load_format")
    } | {
        f"--weight-cache-mode {args['weight_cache_mode']}": args["weight_cache_mode"] == "client",
        "--checkpoint-engine-wait-weights-before-ready": args["checkpoint_engine_wait_weights_before_ready"],
        "--delete-ckpt-after-loading": args["delete_ckpt_after_loading"],
        "--enable-memory-saver without --enable-weights-cpu-backup": (
            args["enable_memory_saver"] and not args["enable_weights_cpu_backup"]
        ),
    }
    for mode, chosen in refused.items():
        if chosen:
            raise ValueError(f"with {mode}, tierstore cannot tell which weights are in use: leave out one of the two")


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _digest(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=repr).encode()).hexdigest()
