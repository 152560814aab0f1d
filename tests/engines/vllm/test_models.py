"""Against `vllm serve` with small random models of each architecture, and with several workers."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from PIL import Image

import tierstore
from tests.engines.vllm.server import MODEL, Server, connector

pytestmark = pytest.mark.timeout(900)

SMALL = {"vocab_size": 49216, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 4}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096, "initializer_range": 0.2}


@pytest.fixture
def model(tmp_path):
    def write(architecture, config):
        torch.manual_seed(0)
        architecture(config).save_pretrained(tmp_path / "model")
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(tmp_path / "model")
        return tmp_path / "model"

    return write


def assert_two_turns_hit_as_the_engines_own_cache_does(server, prompt):
    first = prompt(650)
    second = first + server.complete(first, 130).tokens + prompt(2)
    references = [server.complete(second), server.complete(first)]
    assert [reference.cached for reference in references] == [768, 640]
    for tokens, reference in zip((second, first), references, strict=True):
        server.forget()
        assert server.complete(tokens) == reference


def test_tensor_and_pipeline_parallel_with_small_pages_in_chunks(daemon, model, prompt):
    folder = model(transformers.LlamaForCausalLM, transformers.LlamaConfig(**SMALL))
    flags = ["-tp", 2, "-pp", 2, "--block-size", 16, "--dtype", "bfloat16", "--max-num-batched-tokens", 256]
    with Server(connector(daemon.address), *flags, model=folder, OMP_NUM_THREADS="1") as server:
        assert_two_turns_hit_as_the_engines_own_cache_does(server, prompt)


def test_sliding_windows_beside_full_attention_and_under_preemption(daemon, model, prompt):
    windows = {"use_sliding_window": True, "sliding_window": 100, "max_window_layers": 2, "head_dim": 32}
    folder = model(transformers.Qwen3ForCausalLM, transformers.Qwen3Config(**SMALL, **windows))
    flags = ["--block-size", 16, "--max-model-len", 1024, "--num-gpu-blocks-override", 160]
    with Server(connector(daemon.address), *flags, model=folder) as server:
        assert_two_turns_hit_as_the_engines_own_cache_does(server, prompt)
        prompts = [prompt(300) for _ in range(6)]
        alone = [server.complete(tokens, 150) for tokens in prompts]
        with ThreadPoolExecutor(6) as users:
            together = list(users.map(lambda tokens: server.complete(tokens, 150), prompts))
        assert server.metric("vllm:num_preemptions_total")
    for one, other in zip(alone, together, strict=True):
        assert (other.tokens, other.logprobs) == (one.tokens, pytest.approx(one.logprobs, abs=1e-3))


def test_beside_another_connector_each_gets_its_saves(daemon, model, prompt, tmp_path):
    folder, tokens = model(transformers.LlamaForCausalLM, transformers.LlamaConfig(**SMALL)), prompt(330)
    files = {"shared_storage_path": str(tmp_path / "files")}
    other = {"kv_connector": "ExampleConnector", "kv_role": "kv_both", "kv_connector_extra_config": files}
    both = {"connectors": [connector(daemon.address), other]}
    transfer = {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": both}
    with Server(transfer, model=folder) as server:
        server.complete(tokens)
        reference = server.complete(tokens)
        server.forget()
        assert server.complete(tokens) == reference
        assert server.metric("vllm:tierstore_connected", transport="shm") == 1
    with tierstore.connect(daemon.address) as client:
        assert client.stats()["hit_tokens"] == reference.cached == 320
    assert any((tmp_path / "files").iterdir())


def test_reloaded_weights_neither_read_nor_spoil_the_kv_of_the_old(daemon, model, prompt, tmp_path):
    folder, tokens = model(transformers.LlamaForCausalLM, transformers.LlamaConfig(**SMALL)), prompt(200)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).save_pretrained(tuned := tmp_path / "tuned")
    with Server(connector(daemon.address), model=folder) as server, tierstore.connect(daemon.address) as client:
        old = server.complete(tokens)
        server.forget()
        server.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(tuned)}})
        new = server.complete(tokens)
        server.complete(prompt(200))
        server.forget()
        assert (new.cached, client.stats()["stored_tokens"]) == (0, 192)
        assert new.logprobs != old.logprobs
        server.forget(external=True)
        assert server.complete(tokens) == new
        server.forget()
        assert server.complete(tokens).cached == 192


def test_recurrent_layers_beside_attention(daemon, model, prompt):
    config = transformers.Lfm2Config(**SMALL, layer_types=["conv", "full_attention"] * 2, conv_dim=128, block_dim=128)
    with Server(connector(daemon.address), model=model(transformers.Lfm2ForCausalLM, config)) as server:
        assert_two_turns_hit_as_the_engines_own_cache_does(server, prompt)


def test_mla_on_two_ranks_is_stored_once(daemon, model, prompt):
    """The CPU has no prefix cache for MLA, so the reference is a fresh prefill."""
    config = transformers.DeepseekV3Config(
        **SMALL | {"num_key_value_heads": 4}, first_k_dense_replace=4, q_lora_rank=64
    )
    folder, tokens = model(transformers.DeepseekV3ForCausalLM, config), prompt(321)
    with Server(connector(daemon.address), "-tp", 2, model=folder, OMP_NUM_THREADS="1") as server:
        cold = server.complete(tokens)
        server.forget()
        hit = server.complete(tokens)
    assert (hit.cached, hit.tokens, hit.logprobs) == (320, cold.tokens, pytest.approx(cold.logprobs, abs=1e-3))
    with tierstore.connect(daemon.address) as client:
        assert (client.stats()["stored_tokens"], client.stats()["hit_tokens"]) == (320, 640)


def test_another_image_under_the_same_tokens_misses(daemon, model):
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, extra_special_tokens={"image_token": "<image>"})
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**SMALL),
        vision_config=transformers.CLIPVisionConfig(**vision, image_size=224, patch_size=16),
        image_token_index=tokenizer.image_token_id,
    )
    folder = model(transformers.LlavaForConditionalGeneration, config)
    images = transformers.CLIPImageProcessorPil()
    template = "{% for part in messages[0].content %}{{ part.text or '<image>' }}{% endfor %}"
    transformers.LlavaProcessor(
        images, tokenizer, 16, "default", chat_template=template, num_additional_image_tokens=1
    ).save_pretrained(folder)

    def ask(colour):
        Image.new("RGB", (32, 32), colour).save(png := io.BytesIO(), "png")
        url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
        body = {"model": "model", "messages": [{"role": "user", "content": content}]}
        reply = server.post("/v1/chat/completions", body | {"max_tokens": 4, "temperature": 0, "logprobs": True}).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"][0]["logprobs"]

    flags = ["--chat-template", folder / "chat_template.jinja", "--model-impl", "transformers"]  # Needs no torchvision
    with Server(connector(daemon.address), *flags, model=folder) as server:
        cold, reference = ask("red"), ask("red")
        server.forget()
        assert (cold[0], reference[0], ask("blue")[0]) == (0, 192, 0)
        assert ask("red") == reference
