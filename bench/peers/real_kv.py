"""Makes the bytes that every row moves: a real model's bf16 KV, for English prose. It needs the model hub once."""

import sys
from pathlib import Path

import numpy as np

FILE = Path("build/peers/kv.npy")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPTS, _PROMPT_TOKENS = 12, 2048


def make() -> None:
    from pydoc_data.topics import topics  # Python's own language reference

    import torch
    import transformers

    print(f"computing KV with {MODEL}", file=sys.stderr)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16)
    ids = tokenizer(" ".join(" ".join(topics.values()).split()), return_tensors="pt", verbose=False).input_ids
    parts = []
    with torch.inference_mode():
        for prompt in ids.split(_PROMPT_TOKENS, dim=1)[:_PROMPTS]:
            layers = model(prompt, use_cache=True).past_key_values.layers
            parts.append(torch.stack([torch.cat([layer.keys, layer.values]) for layer in layers]).transpose(2, 3))
    FILE.parent.mkdir(parents=True, exist_ok=True)
    np.save(FILE.with_stem("partial"), torch.cat(parts, dim=2).contiguous().view(torch.uint16).numpy())
    FILE.with_stem("partial").replace(FILE)


if __name__ == "__main__" and not FILE.exists():
    make()
