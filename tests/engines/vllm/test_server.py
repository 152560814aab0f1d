"""Against `vllm serve` with a real model. The reference for a hit is the engine's own prefix hit."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

import tierstore
from tests.conftest import settings
from tests.engines.vllm.server import MODEL, Server, connector, eventually
from tierstore.cli.scratch import ScratchDaemon

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    sizes = settings(dram={"capacity": "512MiB"}, disk={"capacity": "2GiB"})
    with ScratchDaemon(sizes, tmp_path_factory.mktemp("store")) as started:
        yield started


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """Two with the same weights, and one with others."""
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(3)]
    for folder, seed in zip(folders, (1, 1, 2), strict=True):
        random, layer = torch.Generator().manual_seed(seed), "base_model.model.model.layers.0.self_attn.v_proj"
        shapes = {f"{layer}.lora_A.weight": (8, 576), f"{layer}.lora_B.weight": (192, 8)}
        weights = {name: torch.randn(shape, generator=random) / 10 for name, shape in shapes.items()}
        save_file(weights, folder / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
        (folder / "adapter_config.json").write_text(json.dumps(config))
    return folders


@pytest.fixture(scope="module")
def server(daemon):
    """It has only the one flag, and finds the daemon as a user's would."""
    flag = {"kv_connector": "TierstoreConnector", "kv_role": "kv_both"}
    with Server(flag, TIERSTORE_ADDRESS=daemon.address) as started:
        yield started


def own_hit(server, tokens, **fields):
    """Compute a prompt, return the engine's own hit on it, and leave it only in the store."""
    assert server.complete(tokens, **fields).cached == 0
    answer = server.complete(tokens, **fields)
    server.forget()
    return answer


def connected(server):
    return server.metric("vllm:tierstore_connected", transport="shm")


@pytest.mark.ci
def test_a_hit_from_disk_has_the_logprobs_of_the_engines_own_and_shows_in_usage(server, daemon, prompt):
    eventually(lambda: connected(server) == 1)
    reference = own_hit(server, tokens := prompt(600))
    daemon.restart()
    assert (reference.cached, server.complete(tokens)) == (576, reference)
    assert server.metric("vllm:external_prefix_cache_hits_total") >= 576
    server.forget()
    assert server.complete(tokens, stream=True) == reference


@pytest.mark.ci
def test_another_salt_misses(server, prompt):
    reference = own_hit(server, tokens := prompt(200), cache_salt="one")
    assert [server.complete(tokens, **salt).cached for salt in ({}, {"cache_salt": "two"})] == [0, 0]
    assert server.complete(tokens, cache_salt="one") == reference


@pytest.mark.ci
def test_cache_control_goes_in_and_usage_comes_back_streamed_or_not(server, prompt):
    def told(ask, **fields):
        answer = server.complete(tokens, kv_transfer_params={"tierstore": ask}, **fields)
        server.forget()
        return answer.told

    tokens = prompt(200)
    assert "tierstore.ttl" in told({"ttl": "soon"})["error"]
    assert told({"breakpoints": [[128, "1h"]], "named": {"create": "manual", "ttl": "1h"}}) == {
        "usage": {"read": 0, "written": 128, "uncached": 72},
        "miss": {"reason": "new", "token": 0, "idle_seconds": 0},
        "pending": True,
        "named": [],
    }
    again = told({"no_store": True, "named": {}, "provider": "anthropic"}, stream=True)
    assert again["usage"] == {"input_tokens": 72, "cache_read_input_tokens": 128, "cache_creation_input_tokens": 0}
    assert [(one["name"], one["tokens"]) for one in again["named"]] == [("manual", 128)]


def test_the_next_turn_of_a_chat_hits_on_the_generated_tokens(server, prompt):
    history = prompt(100)
    history += server.complete(history, 100).tokens + prompt(20)
    reference = server.complete(history)
    server.forget()
    assert (reference.cached, server.complete(history)) == (192, reference)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_requests_succeed_through_an_outage_which_is_logged_once(server, daemon, prompt, fault):
    cold = server.complete(tokens := prompt(200))
    reference = server.complete(tokens)
    server.forget()
    with tierstore.connect(daemon.address) as client:
        client.flush()
    logged = server.log.count("calls miss until")
    daemon.process.send_signal(fault)
    for _ in range(4):
        assert server.complete(tokens) == cold
        server.forget()
    eventually(lambda: server.log.count("calls miss until") > logged)
    assert connected(server) == 0
    daemon.restart(signal.SIGKILL)
    eventually(lambda: server.forget() or server.complete(tokens) == reference)
    assert (server.log.count("calls miss until") - logged, connected(server)) == (1, 1)
    assert server.metric("vllm:tierstore_events_total", event="call_failed")


def test_a_new_engine_hits_from_disk_after_both_restart_and_shares_with_the_first(server, daemon, prompt, tmp_path):
    """The new engine has a copy of the model, another hash seed, and no daemon when it starts."""
    with Server(connector(daemon.address)) as old:
        reference = own_hit(old, tokens := prompt(2000))
    assert server.complete(tokens) == reference
    daemon.stop()
    copy = shutil.copytree(Path(hf_hub_download(MODEL, "config.json")).parent, tmp_path / "copy")
    with Server(connector(daemon.address), model=copy, PYTHONHASHSEED="7") as new:
        assert (new.complete(prompt(100)).cached, connected(new)) == (0, 0)
        daemon.start()
        assert (reference.cached, new.complete(tokens)) == (1984, reference)
    with tierstore.connect(daemon.address) as client:
        assert client.stats()["hit_tokens"] == 1984


def test_adapters_are_told_apart_by_their_weights(daemon, adapters, prompt):
    tokens, answers = prompt(200), []
    with Server(connector(daemon.address), "--enable-lora") as server:
        base = own_hit(server, tokens)
        for folder in adapters:
            server.post("/v1/load_lora_adapter", {"lora_name": "tuned", "lora_path": str(folder)})
            answers.append(
                server.complete(tokens, model="tuned") if answers else own_hit(server, tokens, model="tuned")
            )
            server.forget()
            server.post("/v1/unload_lora_adapter", {"lora_name": "tuned"})
    assert answers[0].logprobs != base.logprobs
    assert (answers[1], answers[2].cached) == (answers[0], 0)


def test_an_external_reset_empties_every_tier(server, daemon, prompt):
    """Last, because the engine shares nothing afterwards."""
    reference = own_hit(server, tokens := prompt(200))
    with tierstore.connect(daemon.address) as client:
        client.flush()
        server.forget(external=True)
        assert [tier["blocks"] for tier in client.stats()["tiers"].values()] == [0, 0]
    assert own_hit(server, tokens) == reference == server.complete(tokens)
