"""A prefix cache for `generate` in Hugging Face transformers."""

import hashlib
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from tierstore.client.cache import Cache
from tierstore.client.client import Client
from tierstore.client.results import Hit
from tierstore.engines import fingerprint
from tierstore.keys import BLOCK_TOKENS
from tierstore.layout import Layout

# With any of these, KV does not follow from the token ids alone, or the call has its own use for the cache.
_PLAIN_SETTINGS = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "use_cache": True,
    "cache_implementation": None,
    "prompt_lookup_num_tokens": None,
    "assistant_early_exit": None,
    "token_healing": False,
    "penalty_alpha": 0,
    "dola_layers": None,
    "output_attentions": False,
    "output_hidden_states": False,
}
_HARMLESS_ARGUMENTS = {
    "attention_mask",
    "generation_config",
    "logits_processor",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "tokenizer",
}
_NOT_ABOUT_KV = {"_name_or_path", "transformers_version", "use_cache"}


@dataclass(frozen=True)
class _Identity:
    state: list[Any]  # Changes whenever `cache` may have to
    cache: Cache


class PrefixCache:
    """Wraps a model's `generate`: `PrefixCache(model, client).generate(**inputs, max_new_tokens=32)`.

    The namespace is a fingerprint of the weights, the config and the active adapters, and follows changes to them.
    A call that cannot use the cache exactly, such as a batch or a beam search, runs without it: `bypassed` says why.
    """

    def __init__(self, model: Any, client: Client, *, tenant: str | None = None) -> None:
        self._model, self._client, self._tenant = model, client, tenant
        self._base = model.get_base_model() if hasattr(model, "get_base_model") else model
        # transformers 5.27 renamed this argument.
        named_cache = "cache" in inspect.signature(self._base.prepare_inputs_for_generation).parameters
        self._cache_argument = "cache" if named_cache else "past_key_values"
        self._refuse_inexact()
        self._identity = self._identify(self._state())
        self.hit = Hit(0)  # What the last call restored
        self.bypassed: str | None = None

    @property
    def cache(self) -> Cache:
        """The model's cache as its weights are now, for `lookup`, `evict` and `clear`."""
        if (state := self._state()) != self._identity.state:
            self._identity = self._identify(state)
        return self._identity.cache

    def generate(self, inputs: torch.Tensor | None = None, **options: Any) -> Any:
        """As `model.generate`. It restores the longest cached prefix first, and stores prompt and reply afterwards."""
        ids = options.pop("input_ids", inputs)
        self.hit, self.bypassed = Hit(0), self._why_bypass(ids, options)
        if self.bypassed:
            return self._model.generate(ids, **options)
        cache, past = self.cache, DynamicCache(config=self._model.config)
        hit = cache.load(ids[0], device=self._model.device)
        # The first new token needs the logits of the prompt's last, so that one is always computed.
        if hit.kv is not None and (restored := min(hit.tokens, ids.shape[1] - 1)):
            for layer, (keys, values) in zip(past.layers, hit.kv[:, :, None, :restored].transpose(3, 4), strict=True):
                layer.lazy_initialization(keys, values)
                layer.keys, layer.values = keys, values  # `update` would copy them, and the first step does again.
        self.hit = Hit(hit.tokens, hit.tiers)
        options.setdefault("attention_mask", torch.ones_like(ids))
        output = self._model.generate(ids, **options, **{self._cache_argument: past})
        sequence = getattr(output, "sequences", output)[0]
        length = min(past.get_seq_length(), len(sequence)) // BLOCK_TOKENS * BLOCK_TOKENS
        if length > hit.tokens:
            cache.store(sequence[:length], _stacked(past, cache.layout, hit.tokens, length), start=hit.tokens)
        return output

    def _why_bypass(self, ids: Any, options: dict[str, Any]) -> str | None:
        if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or len(ids) != 1 or not ids.numel():
            return "the input is not one sequence of token ids"
        if self._model.training or torch.is_autocast_enabled(self._model.device.type):
            return "the model is in training mode or under autocast"
        config = options.get("generation_config") or self._model.generation_config
        defaults = self._model.generation_config
        for name, value in options.items():
            if value is not None and name not in _HARMLESS_ARGUMENTS and not hasattr(config, name):
                return f"{name} is given"

        def setting(name: str) -> Any:
            found = (options.get(name), getattr(config, name, None), getattr(defaults, name, None))
            return next((value for value in found if value is not None), None)

        if changed := [name for name, plain in _PLAIN_SETTINGS.items() if setting(name) not in (None, plain)]:
            return f"{changed[0]} is set"
        mask, pad = options.get("attention_mask"), setting("pad_token_id")
        if mask is not None:
            return None if mask.shape == ids.shape and mask.all() else "the input is padded"
        # Without a mask, `generate` hides pad tokens unless they also end sequences.
        ends = setting("eos_token_id")
        masked = pad is not None and pad not in (ends if isinstance(ends, list | tuple) else [ends])
        return "the input is padded" if masked and (ids == pad).any() else None

    def _refuse_inexact(self) -> None:
        config = self._model.config.get_text_config(decoder=True)
        kinds = {type(layer) for layer in DynamicCache(config=self._model.config).layers}
        rope = str(getattr(config, "rope_parameters", ""))
        adapters = getattr(self._model, "peft_config", {}).values()
        reasons = {
            "is an encoder-decoder": self._model.config.is_encoder_decoder,
            "has sliding-window or recurrent layers": kinds != {DynamicLayer},
            "rescales RoPE by the sequence's length": "dynamic" in rope or "longrope" in rope,
            "has a prompt-learning adapter": any(adapter.is_prompt_learning for adapter in adapters),
            "is spread over several devices": len({weight.device for weight in self._model.parameters()}) != 1,
        }
        for reason, applies in reasons.items():
            if applies:
                raise ValueError(f"PrefixCache cannot restore KV exactly for a model that {reason}")

    def _tensors(self) -> list[tuple[str, torch.Tensor]]:
        return [*self._model.named_parameters(), *self._model.named_buffers()]

    def _adapters(self) -> list[Any]:
        """What PEFT keeps outside its tensors."""
        layers = (module for module in self._model.modules() if hasattr(module, "merged_adapters"))
        names = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
        return [repr([getattr(layer, name, None) for name in names]) for layer in layers]

    def _state(self) -> list[Any]:
        """Quick to compare. A write through `.data` leaves the version as it was, so a few values are compared too."""
        tensors = [tensor for _, tensor in self._tensors() if tensor.numel()]
        with torch.no_grad():
            samples = torch.cat([tensor.reshape(-1)[:: -(-tensor.numel() // 8)].float() for tensor in tensors])
        versions = [(tensor.data_ptr(), tensor.is_inference() or tensor._version) for tensor in tensors]
        return [versions, samples.cpu().numpy().tobytes(), self._adapters()]

    def _identify(self, state: list[Any]) -> _Identity:
        config = self._model.config
        settings = sorted((name, repr(value)) for name, value in config.to_dict().items() if name not in _NOT_ABOUT_KV)
        described = repr((settings, self._adapters(), fingerprint.of_tensors(self._tensors())))
        model = f"transformers/{config.model_type}/{hashlib.sha256(described.encode()).hexdigest()[:32]}"
        return _Identity(state, self._client.cache(model, self._layout(), tenant=self._tenant))

    def _layout(self) -> Layout:
        """From one real step: configs name these sizes in too many ways."""
        past = DynamicCache(config=self._model.config)
        with torch.no_grad():
            token = torch.zeros((1, 1), dtype=torch.long, device=self._model.device)
            self._model(token, use_cache=True, **{self._cache_argument: past})
        kinds = {
            part is not None and (part.shape, part.dtype)
            for layer in past.layers
            for part in (layer.keys, layer.values)
        }
        if len(kinds) != 1 or not (kind := kinds.pop()):
            raise ValueError("PrefixCache needs keys and values of one shape in every layer")
        (_, heads, _, width), dtype = kind
        return Layout(len(past.layers), heads, width, dtype)


def _stacked(past: Any, layout: Layout, start: int, end: int) -> torch.Tensor:
    parts = [part[0, :, start:end].transpose(0, 1) for layer in past.layers for part in (layer.keys, layer.values)]
    return torch.stack(parts).view(layout.shape(end - start))
