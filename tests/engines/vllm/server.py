"""A real `vllm serve` process on the CPU rig, for the tests and the benchmarks."""

import ctypes
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import requests

import tierstore

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SET_PARENT_DEATH_SIGNAL = 1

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


def stats(daemon):
    with tierstore.connect(daemon.address) as client:
        return client.stats()


def eventually(check, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {check}"
        time.sleep(0.02)
    return result


@dataclass
class Answer:
    tokens: list
    logprobs: list
    cached: int
    first_token_seconds: float = field(compare=False)
    told: dict | None = field(compare=False)  # The connector's part of the response


class Server:
    """Later flags override earlier ones. It is launched at once, and `with` waits until it is ready."""

    def __init__(self, transfer, *flags, model=MODEL, **environment):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._directory = tempfile.TemporaryDirectory(prefix="vllm-")
        self._log = Path(self._directory.name, "log")
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), "--host", "127.0.0.1"]
        command += ["--port", str(port), *FLAGS, *map(str, flags)]
        if transfer:
            command += ["--kv-transfer-config", json.dumps(transfer)]
        environment = {"OMP_NUM_THREADS": "2"} | os.environ | ENVIRONMENT | environment
        environment.pop("VLLM_TARGET_DEVICE", None)  # "cpu" would pick vLLM's own platform over the rig.
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command,
                env=environment,
                cwd=self._directory.name,
                stdout=log,
                stderr=log,
                process_group=0,
                preexec_fn=partial(ctypes.CDLL(None).prctl, SET_PARENT_DEATH_SIGNAL, int(signal.SIGTERM)),
            )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait(self):
        def ready():
            assert self._process.poll() is None, f"vLLM did not start:\n{self.log[-40000:]}"
            time.sleep(0.2)
            with suppress(requests.ConnectionError):
                return requests.get(f"{self.url}/health", timeout=10).ok

        eventually(ready, 600)

    def __enter__(self):
        try:
            self.wait()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._directory.cleanup()

    def post(self, path, body=None, **options):
        reply = requests.post(self.url + path, json=body, timeout=240, **options)
        assert reply.ok, f"{reply.text}\n{self.log[-10000:]}"
        return reply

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

    def metric(self, name, **labels):
        lines = re.findall(rf"^{name}{{(.*)}} (\S+)$", requests.get(f"{self.url}/metrics", timeout=10).text, re.M)
        assert lines, f"there is no metric {name}"
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        return sum(float(value) for found, value in lines if all(label in found for label in wanted))
