import hashlib
import struct
from dataclasses import fields, replace

import numpy as np
import pytest
import torch

from tierstore.keys import MAX_BLOCKS, Namespace, block_keys, count_keys, key_array

BASE = Namespace(model="m", dtype="bfloat16", block_bytes=128, ranks=2)


def test_keys_follow_the_documented_recipe():
    """Stored data is found by these bytes, so they may never change."""
    values = {"model": "m", "revision": "", "adapter": "", "tenant": "", "dtype": "bfloat16", "layout": ""}
    values |= {"block_bytes": "128", "block_tokens": "64", "rank": "0", "ranks": "2"}
    parts = [part.encode() for item in values.items() for part in item]
    seed = hashlib.sha256(b"tierstore namespace 1" + b"".join(struct.pack("<I", len(p)) + p for p in parts)).digest()
    expected = [hashlib.sha256(seed + struct.pack(f"<{n}I", *range(n))).digest() for n in range(64, 1100, 64)]
    assert block_keys(BASE, list(range(1100))) == b"".join(expected)


def test_every_field_of_a_namespace_changes_its_id():
    other = {"dtype": "float16", "block_bytes": 256, "block_tokens": 16, "rank": 1, "ranks": 4}
    variants = [replace(BASE, **{field.name: other.get(field.name, "x")}) for field in fields(BASE)]
    variants += [replace(BASE, model="ab", revision="c"), replace(BASE, model="a", revision="bc")]
    assert len({namespace.id for namespace in (BASE, *variants)}) == len(variants) + 1


def test_tokens_in_any_form_give_the_same_keys():
    tokens = list(range(0, 260, 2))
    forms = [tuple(tokens), range(0, 260, 2), np.arange(260)[::2], torch.arange(260, dtype=torch.int32)[::2]]
    forms += [np.array(tokens, ">u2"), list(np.array(tokens))]
    assert {block_keys(BASE, form) for form in forms} == {block_keys(BASE, tokens)}


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([1, -1], "token 1 is -1"),
        ([2**32], "token 0 is 4294967296"),
        (np.array([0, 2**32 + 5]), "token 1 is 4294967301"),
        (torch.tensor([-100]), "token 0 is -100"),
        ([1.0], "token 0 is 1.0"),
        ([[1, 2]], r"token 0 is \[1, 2\]"),
        (torch.ones(3), "must be integers"),
        (np.ones(3, bool), "must be integers"),
        (torch.ones((1, 3), dtype=torch.long), "one dimension"),
        ("hello", "not str"),
        (None, "not NoneType"),
    ],
)
def test_bad_tokens_are_named(tokens, message):
    with pytest.raises(ValueError, match=message):
        block_keys(BASE, tokens)


def test_bad_keys_are_refused():
    with pytest.raises(ValueError, match="32 for each block"):
        count_keys(b"short")
    with pytest.raises(ValueError, match="past the limit"):
        count_keys(bytes(32 * (MAX_BLOCKS + 1)))
    with pytest.raises(ValueError, match="twice"):
        key_array(bytes(64))
    assert len(key_array(bytes(63) + b"\1")) == 2
