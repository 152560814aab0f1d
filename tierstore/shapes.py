"""The KV shapes of some well-known models."""

import math

from tierstore.config.values import suggest

# Layers, KV heads and head width; or layers and latent width, for MLA
MODELS = {
    "llama-8b": "32,8,128",
    "llama-70b": "80,8,128",
    "llama-70b-tp8": "80,1,128",
    "qwen-0.5b": "24,2,64",
    "smollm2-135m": "30,3,64",
    "deepseek-v3": "61,576",
}


def token_bytes(model: str) -> int:
    """In a 16-bit dtype."""
    if (shape := MODELS.get(model.strip().lower())) is None:
        raise ValueError(f"model {model!r} is not one of {', '.join(MODELS)}: {suggest(model, MODELS)}")
    sizes = [int(size) for size in shape.split(",")]
    return 2 * math.prod(sizes) * (2 if len(sizes) == 3 else 1)
