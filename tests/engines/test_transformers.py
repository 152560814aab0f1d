"""The adapter, with real models through a real store."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, LlamaConfig, MistralConfig

from tierstore.engines.transformers import PrefixCache

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SCORED = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
IDS = (torch.arange(128) % 90 + 5)[None]


def tiny(config=None):
    torch.manual_seed(0)
    config = config or LlamaConfig(**TINY, num_key_value_heads=2, eos_token_id=None)
    return AutoModelForCausalLM.from_config(config).eval()


def assert_as_cold(cached, model, ids, hit, **options):
    """Text often survives bad KV, so the logits are compared too."""
    warm, cold = (each.generate(ids, **SCORED, **options) for each in (cached, model))
    assert cached.hit.tokens == hit
    assert torch.equal(warm.sequences, cold.sequences)
    torch.testing.assert_close(warm.logits, cold.logits, atol=1e-3, rtol=1e-3)


@pytest.fixture(scope="module")
def text():
    words = " ".join(f"Line {i} of the ledger says {i * i} apples." for i in range(25))
    return AutoTokenizer.from_pretrained(NAME)(words, return_tensors="pt").input_ids[:, :300]


def test_real_model_gives_its_cold_output_from_dram_and_from_disk_after_a_restart(embed, text):
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    with embed() as client:
        cached = PrefixCache(model, client)
        cached.generate(text, max_new_tokens=1)
        assert_as_cold(cached, model, text, hit=256)
    cached = PrefixCache(model, embed())
    assert_as_cold(cached, model, text, hit=256)
    assert cached.hit.tiers == {"dram": 0, "disk": 256}


def test_real_bf16_kv_takes_well_under_its_size_on_disk(embed, text):
    client = embed()
    PrefixCache(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16), client).generate(
        text[:, :128], max_new_tokens=1
    )
    client.flush()
    disk = client.stats()["tiers"]["disk"]
    assert disk["kv_bytes"] / disk["used_bytes"] > 1.4


@pytest.mark.parametrize(
    "config", [None, GPT2Config(n_embd=32, n_layer=2, n_head=4, vocab_size=100, bos_token_id=0, eos_token_id=0)]
)
def test_whole_prompt_hit_and_the_next_turn_hit_on_the_reply(embed, config):
    model = tiny(config)
    cached = PrefixCache(model, embed())
    assert_as_cold(cached, model, IDS, hit=0)
    assert_as_cold(cached, model, IDS, hit=128)
    turn = cached.generate(input_ids=IDS, min_new_tokens=70, max_new_tokens=70, do_sample=False)
    assert_as_cold(cached, model, torch.cat([turn, IDS[:, :9]], 1), hit=192)


def test_namespace_follows_weights_config_and_tenant(embed):
    client, model = embed(), tiny()
    cached = PrefixCache(model, client)
    cached.generate(IDS, max_new_tokens=1)
    assert PrefixCache(tiny(), client).cache.lookup(IDS[0]).tokens == 128
    assert PrefixCache(tiny(), client, tenant="t").cache.lookup(IDS[0]).tokens == 0
    other = tiny(LlamaConfig(**TINY, num_key_value_heads=2, eos_token_id=None, rms_norm_eps=0.1))
    assert PrefixCache(other, client).cache.lookup(IDS[0]).tokens == 0
    weight = model.model.layers[0].self_attn.k_proj.weight
    with torch.no_grad():
        weight[3, 5] += 1
    assert_as_cold(cached, model, IDS, hit=0)
    weight.data *= 2
    assert_as_cold(cached, model, IDS, hit=0)


@pytest.mark.parametrize(
    ("ids", "options"),
    [
        (IDS.repeat(2, 1), {}),
        (IDS, {"num_beams": 2}),
        (IDS, {"attention_mask": (torch.arange(128) > 3).long()[None]}),
        (IDS, {"pad_token_id": 7}),
        (IDS, {"position_ids": torch.arange(128)[None] * 2}),
        (IDS, {"use_cache": False}),
    ],
)
def test_call_that_cannot_be_exact_neither_reads_nor_writes(embed, ids, options):
    client, model = embed(), tiny()
    cached = PrefixCache(model, client)
    cached.generate(IDS[:, :64], max_new_tokens=1)
    assert_as_cold(cached, model, ids, hit=0, **options)
    assert cached.bypassed
    assert client.stats()["stored_tokens"] == 64


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (MistralConfig(**TINY, num_key_value_heads=2, sliding_window=16), "sliding-window"),
        (LlamaConfig(**TINY, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}), "RoPE"),
    ],
)
def test_model_that_cannot_be_exact_is_refused_by_name(embed, config, reason):
    with pytest.raises(ValueError, match=reason):
        PrefixCache(tiny(config), embed())
