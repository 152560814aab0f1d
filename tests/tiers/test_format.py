"""A store written in each released format opens, whole. The archives are never made again."""

import shutil
from pathlib import Path

import torch

import tierstore
from tests.data import load_exact

TOKENS = list(range(128))
DTYPES = (torch.bfloat16, torch.float32, torch.float8_e4m3fn)


def contents(client):
    """Each codec path, and a record of several pieces."""
    for dtype in DTYPES:
        layout = tierstore.Layout(2, 2, 512, dtype)
        values = torch.arange(2 * 2 * 128 * 2 * 512) % 251 - 125
        yield client.cache("kept", layout, tenant="é"), values.to(dtype).view(layout.shape(128))


def test_format_1_opens_whole(embed, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.tar.xz"), tmp_path / "disk", filter="data")
    client = embed(disk={"ttl": "never"})
    for cache, kv in contents(client):
        assert load_exact(cache, TOKENS, kv).tiers["disk"] == 128
    assert client.cache("cleared", cache.layout).lookup(TOKENS).tokens == 0
    assert client.stats()["tiers"]["disk"]["blocks"] == 6
    assert [(named.name, named.tokens) for named in client.list_named()] == [("manual", 128)]
