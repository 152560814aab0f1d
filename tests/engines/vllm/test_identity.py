"""What may share KV and what may not, and what is refused at the start."""

import shutil
import time

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

import tierstore
from tests.engines.vllm.engine import write_model
from tierstore.engines.vllm.keys import RequestKeys


def write_adapter(folder, weights):
    time.sleep(0.02)  # File times move in ticks.
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.safetensors").write_text(weights)
    return {"lora": LoRARequest("tuned", 1, str(folder)), "lora_weights": weights}


@pytest.mark.ci
def test_the_same_weights_hit_under_another_path_and_others_never_under_the_same(engine, prompt, tmp_path):
    tokens = prompt(100)
    engine().complete(tokens)
    assert engine(model=shutil.copytree(tmp_path / "model", tmp_path / "copy")).complete(tokens).cached == 96
    write_model(tmp_path / "model", weight=2)
    assert engine().complete(tokens).cached == 0


def test_each_setting_that_changes_kv_is_a_miss_and_others_are_not(engine, prompt):
    tokens = prompt(100)
    engine().complete(tokens)
    for settings in (
        {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}},
        {"hf_overrides": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}},
        {"dtype": "float16"},
        {"model_impl": "vllm"},
        {"options": {"tenant": "other"}},
        {"options": {"weights_id": "v2"}},
    ):
        assert engine(**settings).complete(tokens).cached == 0, settings
    assert engine(max_model_len=1024, served_model_name="other", seed=7).complete(tokens).cached == 96


def test_a_tenants_token_over_mutual_tls_reaches_its_own_kv_and_no_other(engine, tenant_options, prompt, caplog):
    vllm, tokens = engine(options=tenant_options), prompt(100)
    assert [vllm.complete(tokens, salt="b").cached for _ in range(2)] == [0, 96]
    named = vllm.complete(tokens, salt="b", ask={"named": {"create": "n", "ttl": 60}}).told["named"]
    assert (vllm.transport, len(named)) == ("stream", 1)
    assert engine(options=tenant_options | {"token": "b"}).complete(tokens, salt="b").cached == 0
    denied = engine(options=tenant_options | {"token": "b", "tenant": "a"})
    assert [denied.complete(tokens, salt="b").cached for _ in range(3)] == [0, 0, 0]
    assert caplog.text.count("this token is for tenant 'b'") == 1
    assert vllm.scheduler.reset_prefix_cache(reset_connector=True)
    assert engine(options=tenant_options).complete(tokens, salt="b").cached == 0


def test_salts_are_apart_whatever_they_hold(engine, prompt):
    vllm, tokens = engine(), prompt(100)
    salts = [None, "a", "a/b", "\u00e9\U0001f600", "\ud800", "x" * 100_000]
    assert [vllm.complete(tokens, salt=salt).cached for salt in salts] == [0] * len(salts)
    assert [vllm.complete(tokens, salt=salt).cached for salt in salts] == [96] * len(salts)


def test_an_adapter_is_known_by_its_weights_and_not_its_name_or_path(engine, prompt, tmp_path):
    first, copy, other = (write_adapter(tmp_path / name, name[0]) for name in ("a1", "a2", "b"))
    vllm, tokens = engine(enable_lora=True), prompt(100)
    assert [vllm.complete(tokens, **adapter).cached for adapter in ({}, first, copy, other)] == [0, 0, 96, 0]
    replaced = write_adapter(tmp_path / "a1", "c")
    assert [vllm.complete(tokens, **replaced).cached for _ in range(2)] == [0, 0]
    restarted = engine(enable_lora=True)
    assert [restarted.complete(tokens, **replaced).cached for _ in range(2)] == [0, 96]


def test_an_adapter_written_after_the_start_is_cached_only_on_a_promise(engine, prompt, tmp_path):
    careful, promised = engine(enable_lora=True), engine(enable_lora=True, options={"immutable_adapters": True})
    adapter, tokens = write_adapter(tmp_path / "late", "a"), prompt(100)
    assert [vllm.complete(tokens, **adapter).cached for vllm in (careful, promised, promised, careful)] == [0, 0, 96, 0]
    assert careful.events["request_bypassed"] == 2


def test_an_adapter_that_changes_under_a_request_saves_nothing(engine, prompt, tmp_path):
    adapter, tokens = write_adapter(tmp_path / "adapter", "a"), prompt(100)
    vllm = engine(enable_lora=True)
    result = vllm.add(tokens, **adapter)
    vllm.scheduler.connector._scheduler._tracks[result.id].lookup.result()
    write_adapter(tmp_path / "adapter", "b")
    vllm.run()
    assert vllm.events["save_dropped"] == 1


def test_keys_part_at_the_first_block_that_has_another_image_or_embedding(prompt):
    tokens = prompt(96)

    def keys(image=None, offset=40, **fields):
        images = [MultiModalFeatureSpec(None, "image", image, PlaceholderRange(offset, 20))] if image else None
        request = Request("r", tokens, SamplingParams(), None, mm_features=images, **fields)
        found = RequestKeys(request, 16, 0).up_to(96, 16)
        return [found[at : at + 32] for at in range(0, len(found), 32)]

    def shared(one, other):
        return sum(a == b for a, b in zip(one, other, strict=True))

    assert [shared(keys("cat"), other) for other in (keys("cat"), keys("dog"), keys("cat", 41), keys())] == [6, 2, 2, 2]
    zeros = torch.zeros(96, 4)
    assert shared(keys(prompt_embeds=zeros), keys(prompt_embeds=zeros.index_fill(0, torch.tensor(50), 1))) == 3


def test_an_external_reset_clears_the_model_from_every_tier_and_no_other(engine, daemon, prompt, tmp_path):
    vllm, tenant, other = engine(), engine(options={"tenant": "t"}), engine(model=write_model(tmp_path / "other", 2))
    tokens = prompt(100)
    for one in (vllm, tenant, other):
        one.complete(tokens)
    with tierstore.connect(daemon.address) as client:
        client.flush()
    assert vllm.scheduler.reset_prefix_cache(reset_connector=True)
    daemon.restart()
    assert [one.complete(tokens).cached for one in (vllm, vllm, tenant, other)] == [0, 96, 0, 96]


def test_after_a_reset_the_weights_may_be_new_so_nothing_is_shared(engine, daemon, prompt):
    vllm, tokens = engine(), prompt(100)
    vllm.complete(tokens)
    daemon.stop()
    assert not vllm.scheduler.reset_prefix_cache(reset_connector=True)
    daemon.start()
    assert vllm.complete(tokens).cached == 0
    vllm.complete(fresh := prompt(100))
    assert engine().complete(fresh).cached == 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"options": {"adress": "unix:/x"}}, "no option 'adress': did you mean 'address'"),
        ({"options": {"timeout": "soon"}}, "option 'timeout'"),
        ({"options": {"address": "127.0.0.1:1", "tls_ca": "/nowhere"}}, "must be PEM files"),
        ({"load_format": "dummy"}, "--load-format dummy.*weights_id"),
        ({"weight_transfer_config": {"backend": "nccl"}}, "--weight-transfer-config"),
        ({"kind": "reference window"}, "layers under RSWAManager"),
        ({"kind": "mamba", "enable_prefix_caching": False}, "Mamba layers with --no-enable-prefix-caching"),
    ],
)
def test_what_cannot_be_served_exactly_is_refused_by_name(engine, settings, cause):
    with pytest.raises(ValueError, match=cause):
        engine(**settings)
