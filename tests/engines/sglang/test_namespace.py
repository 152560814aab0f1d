"""Engines share pages only when they would compute the same bytes, and a mode that cannot be known is refused."""

from tests.engines.sglang.rig import ATTACH, prompt, until, write_model

# isort: split

import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from sglang.srt.managers.req import Req
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.model_executor.weight_checker import WeightChecker
from sglang.srt.multimodal.cache.prefix_identity import MediaPrefixIdentity
from sglang.srt.sampling.sampling_params import SamplingParams

from tierstore.engines.sglang import weights

TOKENS = prompt(256)
YARN = '{"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 10000.0}}'


def shares(writer, reader):
    writer.insert(TOKENS)
    return {0: False, len(TOKENS): True}[reader.prefetch(TOKENS)]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({}, {"options": {"tenant": "other"}}),
        ({}, {"kv": torch.float16}),
        ({"kv": torch.float8_e4m3fn}, {"kv": torch.float8_e5m2}),
        ({}, {"dtype": "float16"}),
        ({}, {"quantization": "w8a8_int8"}),
        ({}, {"json_model_override_args": YARN}),
        ({}, {"context_length": 1024}),
        ({}, {"mm_process_config": {"image": {"max_pixels": 1024}}}),
        ({}, {"hicache_mem_layout": "page_first_direct"}),
        ({}, {"shape": {"head_num": 4, "head_dim": 8}}),
        ({}, {"shape": {"start_layer": 3, "end_layer": 6}}),
        ({}, {"page": 64}),
        ({}, {"tp_size": 2}),
        ({"tp_size": 2}, {"tp_size": 2, "rank": 1}),
        ({"pp_size": 2}, {"pp_size": 2, "rank": 1}),
        ({"kind": "mla", "pp_size": 2}, {"kind": "mla", "pp_size": 2, "rank": 1}),
    ],
    ids=lambda flags: ",".join(flags) or "default",
)
def test_a_setting_that_changes_kv_is_a_miss(engine, one, other):
    writer = engine(**one)
    assert not shares(writer, engine(**other))
    assert engine(**one).prefetch(TOKENS) == len(TOKENS)


def test_a_tenants_token_over_mutual_tls_reaches_its_own_kv_and_no_other(engine, tenant_options, caplog):
    assert shares(engine(options=tenant_options), engine(options=tenant_options))
    assert engine(options=tenant_options | {"token": "b"}).prefetch(TOKENS) == 0
    denied = engine(options=tenant_options | {"token": "b", "tenant": "a"})
    assert [denied.prefetch(TOKENS) for _ in range(2)] == [0, 0]
    denied.insert(TOKENS)
    assert caplog.text.count("this token is for tenant 'b'") == 1


def test_settings_that_leave_kv_alone_share(engine):
    flags = {"served_model_name": "alias", "port": 31000, "nccl_port": 31001, "random_seed": 7, "hicache_ratio": 3}
    assert shares(engine(), engine(**flags, cuda_graph_max_bs_decode=4, mem_fraction_static=0.5))


@pytest.mark.parametrize(("variable", "shared"), [("SGLANG_ROPE_CACHE_FP32", False), ("SGLANG_RUN_ID", True)])
def test_environment_variables_count_unless_they_are_known_not_to(engine, monkeypatch, variable, shared):
    writer = engine()
    monkeypatch.setenv(variable, "1")
    assert shares(writer, engine()) == shared


def test_other_weights_under_the_same_path_miss(engine, model, tmp_path):
    writer = engine()
    shutil.copy(Path(write_model(tmp_path / "tuned", seed=1), "model.safetensors"), model)
    assert not shares(writer, engine())


def test_the_same_weights_under_another_path_hit(engine, model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    (copy / "README.md").write_text("Not weights")
    (copy / "generation_config.json").write_text("{}")
    assert shares(engine(), engine(str(copy)))


def test_a_downloaded_repository_is_known_by_its_snapshot(model, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(weights, "process_start", time.time)
    repository, commit = tmp_path / "hub" / "models--maker--model", "a" * 40
    shutil.copytree(model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    assert weights.fingerprint("maker/model") == weights.fingerprint(model)
    with pytest.raises(ValueError, match="no weight files"):
        weights.fingerprint("maker/model", revision="b" * 40)

    elsewhere = tmp_path / "downloads" / repository.name / "snapshots" / commit
    elsewhere.mkdir(parents=True)
    shutil.move(repository / "snapshots" / commit / "model.safetensors", elsewhere)
    assert weights.fingerprint("maker/model", download_dir=str(tmp_path / "downloads")) == weights.fingerprint(model)


def test_other_kv_scales_under_the_same_path_miss(engine, tmp_path):
    scales = tmp_path / "scales.json"
    scales.write_text('{"0": 0.5}')
    writer = engine(quantization_param_path=str(scales))
    scales.write_text('{"0": 0.7}')
    assert not shares(writer, engine(quantization_param_path=str(scales)))


def test_other_draft_weights_under_the_same_path_miss(engine, tmp_path):
    flags = {"speculative_draft_model_path": write_model(tmp_path / "draft")}
    writer = engine(**flags)
    assert shares(writer, engine(**flags))
    write_model(tmp_path / "draft", seed=1)
    assert not shares(writer, engine(**flags))


def test_other_lora_weights_under_the_same_name_and_path_miss(engine, tmp_path):
    flags = {"enable_lora": True, "lora_paths": [f"tuned={write_model(tmp_path / 'lora')}"]}
    writer = engine(**flags)
    assert shares(writer, engine(**flags))
    write_model(tmp_path / "lora", seed=1)
    assert not shares(writer, engine(**flags))


def test_requests_share_only_with_the_same_salt_adapter_and_image(engine):
    def of_request(**fields):
        request = Req("request", "", TOKENS, SamplingParams(), **fields)
        return {"extra_key": request.extra_key, "cache_salt": request.cache_salt}

    keys = [of_request(cache_salt=salt) for salt in (None, "a", "a/b", "é" * 5000)]
    keys += [of_request(extra_key="a"), of_request(lora_id="1" * 32), of_request(lora_id="2" * 32)]
    keys += [{"media_identity": MediaPrefixIdentity(((0, hashlib.sha256(image).digest()),))} for image in (b"a", b"b")]
    writer, reader = engine(size=4096), engine(size=4096)
    for key in keys:
        assert reader.prefetch(TOKENS, **key) == 0
        stored = writer.save(TOKENS, **key)
        assert reader.prefetch(TOKENS, **key) == len(TOKENS)
        assert reader.host_pages(TOKENS, **key) == stored


def test_mla_is_stored_once_for_all_ranks(engine, client):
    first, second = (engine(kind="mla", tp_size=2, rank=rank) for rank in range(2))
    before = client.stats()["stored_tokens"]
    second.insert(prompt(256, seed=1))
    stored = first.save(TOKENS)
    assert client.stats()["stored_tokens"] - before == len(TOKENS)
    assert second.prefetch(TOKENS) == len(TOKENS)
    assert second.host_pages(TOKENS) == stored


def test_mla_reaches_the_daemon_of_a_host_without_rank_0(engine):
    flags = {"kind": "mla", "tp_size": 2, "rank": 1, "nnodes": 2, "node_rank": 1, "dist_init_addr": "127.0.0.1:1"}
    assert shares(engine(**flags), engine(**flags))


@pytest.mark.parametrize("how", ["session", "reset"])
def test_nothing_is_loaded_or_stored_once_the_weights_are_updated(engine, caplog, how):
    updated, layer, later = engine(), torch.nn.Linear(4, 4), prompt(256, seed=1)
    engine().insert(TOKENS)
    if how == "reset":
        with torch.no_grad():
            WeightChecker(get_model=lambda: layer).handle("reset_tensors", role="target")
    else:
        unused = dict.fromkeys(["model_config", "update_model_fields", "recapture_cuda_graph", "get_model_runner"])
        fields = {"tp_rank": 0, "device": "cpu", "gpu_id": 0, "custom_weight_loaders": {}}
        WeightUpdater(get_model=lambda: layer, **fields, **unused).begin_weight_update()
    assert updated.prefetch(TOKENS) == 0
    updated.insert(later)
    until(lambda: "weights were updated" in caplog.text)
    updated.close()

    weights.changed.clear()  # As in another process
    reader = engine()
    assert (reader.prefetch(TOKENS), reader.prefetch(later)) == (len(TOKENS), 0)


def test_clearing_removes_the_model_from_every_tier_and_no_other(engine, client, tmp_path):
    other = write_model(tmp_path / "other", seed=1)
    first, second = (engine(tp_size=2, rank=rank) for rank in range(2))
    for writer in (first, second, engine(other)):
        writer.insert(TOKENS)
    client.flush()
    assert first.tree.clear_storage_backend()
    assert [engine(tp_size=2, rank=rank).prefetch(TOKENS) for rank in range(2)] == [0, 0]
    assert engine(other).prefetch(TOKENS) == len(TOKENS)


@pytest.mark.ci
def test_another_process_hits_and_reports_its_connection(engine, daemon, model, tmp_path):
    stored = engine().save(TOKENS)
    script = (
        "import sys; from tests.engines.sglang.rig import *;"
        "reader = Engine(sys.argv[1], {'address': sys.argv[2]}); reader.prefetch(prompt(256));"
        "print(b''.join(reader.host_pages(prompt(256)).values()).hex());"
        "from prometheus_client import generate_latest, multiprocess;"
        "print(generate_latest(multiprocess.MultiProcessCollector(None)).decode())"
    )
    variables = os.environ | {"PYTHONHASHSEED": "5", "PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    command = [sys.executable, "-c", script, model, daemon.address]
    result = subprocess.run(command, env=variables, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert b"".join(stored.values()).hex() in result.stdout.splitlines()
    assert 'sglang:tierstore_connected{transport="shm"} 1.0' in result.stdout


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ({"load_format": "dummy"}, "--load-format dummy"),
        ({"weight_cache_mode": "client"}, "--weight-cache-mode"),
        ({"enable_memory_saver": True}, "--enable-memory-saver"),
        ({"delete_ckpt_after_loading": True}, "--delete-ckpt-after-loading"),
        ({"checkpoint_engine_wait_weights_before_ready": True}, "--checkpoint-engine"),
        ({"hicache_mem_layout": "page_unified"}, "page_unified"),
        ({"kind": "dsa", "page": 64, "hicache_mem_layout": "layer_first"}, "DSAIndexerPoolHost.*layer_first"),
        ({"options": {"hicache_storage_pass_prefix_keys": False}}, "hicache_storage_pass_prefix_keys"),
        ({"options": {"adress": "unix:/x"}}, "did you mean 'address'"),
        ({"options": {"timeout": "5s"}}, "timeout must be"),
        ({"options": {"tenant": 5}}, "tenant must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_exactly_is_refused_by_name(engine, flags, name):
    with pytest.raises(ValueError, match=name):
        engine(**flags)


def test_a_host_pool_of_another_kind_is_refused_by_name(engine):
    with pytest.raises(ValueError, match="LogicalHostPool"):
        engine().backend.register_mem_host_pool_v2(LogicalHostPool(256, 16), "side")


def test_weights_replaced_while_the_server_starts_are_refused(engine, model, monkeypatch):
    monkeypatch.setattr(weights, "process_start", lambda: os.stat(model).st_ctime - 60)
    with pytest.raises(ValueError, match="changed after this server started"):
        engine()


def test_only_a_server_launched_with_tierstore_can_attach_it(engine, daemon):
    config = json.dumps(ATTACH | {"address": daemon.address})
    attached, why = engine(hicache_storage_backend=None).tree.attach_storage_backend("dynamic", config)
    assert not attached
    assert "running server" in why

    reader = engine()
    assert reader.tree.detach_storage_backend()[0]
    assert reader.tree.attach_storage_backend("dynamic", config)[0]
    assert shares(engine(), reader)
