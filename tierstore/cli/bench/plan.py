"""What to measure."""

import re
from dataclasses import dataclass

import torch

from tierstore.keys import BLOCK_TOKENS, LOCAL_TIERS
from tierstore.layout import Layout
from tierstore.shapes import MODELS

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp8": torch.float8_e4m3fn}
DTYPES |= {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}


@dataclass(frozen=True)
class Case:
    model: str
    layout: Layout
    lengths: list[int]


def _one_of(kind: str, name: str, choices: list[str]) -> str:
    if (name := name.strip().lower()) not in choices:
        raise ValueError(f"{kind} {name!r} is not one of {', '.join(choices)}")
    return name


def _layout(shape: str, dtype: torch.dtype) -> Layout:
    parts = re.split(r"\s*[,x]\s*", shape.strip())
    if len(parts) not in (2, 3) or not all(part.isdecimal() for part in parts):
        raise ValueError(f"shape {shape!r} is neither LAYERS,KV_HEADS,HEAD_DIM nor LAYERS,LATENT_DIM")
    layers, *heads, width = map(int, parts)
    return Layout(layers, heads[0], width, dtype) if heads else Layout.mla(layers, width, dtype)


def _length(text: str) -> int:
    match = re.fullmatch(r"([1-9]\d*)(k?)", text.strip().lower())
    length = int(match[1]) * (1024 if match[2] else 1) if match else 0
    if length < BLOCK_TOKENS:
        raise ValueError(f"tokens {text!r} is not a length of {BLOCK_TOKENS} or more, such as 4096 or 4k")
    return length - length % BLOCK_TOKENS


def cases(models: list[str], shapes: list[str], dtype: str, tokens: str) -> list[Case]:
    names = [_one_of("model", name, list(MODELS)) for given in models for name in given.split(",")]
    chosen = {name: MODELS[name] for name in (names if names or shapes else ["llama-8b"])}
    chosen |= {shape: shape for shape in shapes}
    lengths, kind = sorted(set(map(_length, tokens.split(",")))), DTYPES[_one_of("dtype", dtype, list(DTYPES))]
    return [Case(name, _layout(shape, kind), lengths) for name, shape in chosen.items()]


def tiers(text: str) -> list[str]:
    wanted = {_one_of("tier", name, list(LOCAL_TIERS)) for name in text.split(",")}
    return [tier for tier in LOCAL_TIERS if tier in wanted]
