"""A real `vllm serve` process on the CPU rig, for the tests and the benchmarks."""

import json
import os
import time
from dataclasses import dataclass, field

from tests.engines.process import MODEL, EngineProcess, eventually

ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # A lone worker shares the scheduler's process, as on a GPU.
    "VLLM_SERVER_DEV_MODE": "1",  # Adds POST /reset_prefix_cache
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
}
FLAGS = [
    *("--worker-cls", "vllm_rig.worker.RigWorker", "--enforce-eager", "-cc", '{"custom_ops":["none"]}'),
    *("--dtype", "float32", "--block-size", "64", "--max-model-len", "4096", "--kv-cache-memory-bytes", "512M"),
    *("--served-model-name", "model", "--enable-prompt-tokens-details"),
]


def connector(address, **options):
    extra = {"address": address, **options}
    return {"kv_connector": "TierstoreConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}


@dataclass
class Answer:
    tokens: list
    logprobs: list
    cached: int
    first_token_seconds: float = field(compare=False)
    told: dict | None = field(compare=False)  # The connector's part of the response


class Server(EngineProcess):
    """Later flags override earlier ones."""

    def __init__(self, transfer, *flags, model=MODEL, **environment):
        attach = ["--kv-transfer-config", json.dumps(transfer)] if transfer else []
        environment = {"OMP_NUM_THREADS": "2"} | os.environ | ENVIRONMENT | environment
        environment.pop("VLLM_TARGET_DEVICE", None)  # "cpu" would pick vLLM's own platform over the rig.
        super().__init__("vllm.entrypoints.cli.main", ["serve", model, *FLAGS, *flags, *attach], environment)

    def complete(self, prompt, max_tokens=4, *, stream=False, **fields):
        """Greedy, with the logprob of each token."""
        body = {"model": "model", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"logprobs": 0, "return_token_ids": True} | fields
        began, first = time.perf_counter(), 0
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            parts = []
            for line in self.post("/v1/completions", body, stream=True).iter_lines(chunk_size=None):
                if line.startswith(b"data: {"):
                    first = first or time.perf_counter() - began
                    parts.append(json.loads(line.removeprefix(b"data: ")))
        else:
            parts = [self.post("/v1/completions", body).json()]
        choices = [choice for part in parts for choice in part["choices"]]
        return Answer(
            [token for choice in choices for token in choice["token_ids"]],
            [value for choice in choices for value in choice["logprobs"]["token_logprobs"]],
            (parts[-1]["usage"]["prompt_tokens_details"] or {}).get("cached_tokens") or 0,
            first,
            next((params["tierstore_result"] for part in parts if (params := part.get("kv_transfer_params"))), None),
        )

    def forget(self, external=False):
        """Empty the engine's own cache. It refuses while a save holds pages, so this also waits for those."""
        eventually(lambda: self.post(f"/reset_prefix_cache?reset_external={external}").json()["success"])
