"""A whole SGLang server with a real model, attached as docs/sglang.md says."""

from tests.engines.sglang.rig import ATTACH, prompt

# isort: split

import json
import os
import secrets
import signal
from pathlib import Path

from tests.engines.process import MODEL, EngineProcess, eventually, stats

FLAGS = [
    *("--model-path", MODEL, "--page-size", 64, "--enable-hierarchical-cache", "--hicache-storage-backend", "dynamic"),
    *("--device", "cpu", "--attention-backend", "torch_native", "--max-total-tokens", 4096, "--enable-metrics"),
]
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "SGLANG_HOST_IP": "127.0.0.1", "PYTHONPATH": str(Path(__file__).parents[3])}


class Server(EngineProcess):
    def __init__(self, daemon, *flags, **variables):
        attach = ["--hicache-storage-backend-extra-config", json.dumps(ATTACH | {"address": daemon.address})]
        key = secrets.token_hex()  # Each server has its own, and they share KV all the same.
        self.admin = {"Authorization": f"Bearer {key}"}
        environment = os.environ | ENVIRONMENT | {"SGLANG_ADMIN_API_KEY": key}
        super().__init__("tests.engines.sglang.launch", [*FLAGS, *attach, *flags], environment | variables)

    def complete(self, tokens):
        """The tokens that were cached, and the reply with its logprobs."""
        body = {"input_ids": tokens, "return_logprob": True}
        body["sampling_params"] = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
        about = self.post("/generate", body).json()["meta_info"]
        return about["cached_tokens"], about["output_token_logprobs"]

    def forget(self):
        """Empty the engine's own cache."""
        self.post("/flush_cache?timeout=30", headers=self.admin)


def test_a_prompt_hits_from_disk_after_both_restart_and_is_served_while_the_daemon_is_away(serve):
    daemon, tokens = serve(dram={"capacity": "256MiB"}, disk={"capacity": "1GiB"}), prompt(1000)
    with Server(daemon) as server:
        cold, own = server.complete(tokens), server.complete(tokens)
        assert (cold[0], own[0]) == (0, 960)
        eventually(lambda: stats(daemon)["stored_tokens"] >= 960)
    daemon.restart()
    with Server(daemon) as server:
        assert server.complete(tokens) == own
        assert stats(daemon)["hit_tokens"] == 960
        assert server.metric("sglang:tierstore_connected", transport="shm") == 1

        daemon.stop(signal.SIGKILL)
        server.forget()
        assert server.complete(tokens) == cold
        assert server.log.count("calls miss until it is back") == 1
        daemon.start()
        eventually(lambda: server.metric("sglang:tierstore_connected", transport="shm"))
        server.forget()
        assert server.complete(tokens) == own

        assert server.post("/update_weights_from_disk", {"model_path": MODEL}, headers=server.admin).json()["success"]
        assert server.complete(tokens) == cold
        assert server.metric("sglang:tierstore_skipped_calls_total", reason="weights_updated")


def test_three_ranks_hit_together_and_miss_together_while_the_daemon_is_stopped(serve):
    daemon, tokens = serve(dram={"capacity": "256MiB"}), prompt(500)
    with Server(daemon, "--tp-size", 3, SGLANG_CPU_OMP_THREADS_BIND="0|0|0", OMP_NUM_THREADS="1") as server:
        cold, own = server.complete(tokens), server.complete(tokens)
        eventually(lambda: stats(daemon)["stored_tokens"] >= 3 * 448)
        server.forget()
        assert server.complete(tokens) == own != cold
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            server.forget()
            assert server.complete(tokens) == cold
        finally:
            daemon.process.send_signal(signal.SIGCONT)
