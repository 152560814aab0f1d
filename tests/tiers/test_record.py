from dataclasses import replace

import numpy as np
import pytest
import torch

from tierstore.tiers import codec, record

IDENTITY = record.Identity(b"n" * 32, 7, b"k" * 32)
DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn]


def packed(block, item_bytes):
    return record.pack(IDENTITY, block, item_bytes, np.empty(record.bound(len(block)), np.uint8))


def unpacked(data, size, identity=IDENTITY):
    block = np.empty(size, np.uint8)
    record.unpack(identity, data, block)
    return block


def normal(count, dtype):
    return torch.randn(count, generator=torch.Generator().manual_seed(0)).to(dtype).view(torch.uint8).numpy()


@pytest.mark.parametrize("count", [1, 63, codec.RUN_VALUES, 3 * codec.RUN_VALUES + 5])
@pytest.mark.parametrize("dtype", DTYPES)
def test_records_come_back_exact(dtype, count):
    block = normal(count, dtype)
    assert np.array_equal(unpacked(packed(block, dtype.itemsize), len(block)), block)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_bit_pattern_survives_compression(dtype):
    patterns = np.arange(1 << 16, dtype=np.uint32) * 0x10001
    block = np.concatenate([patterns.view(np.uint8), np.zeros(1 << 19, np.uint8)])
    data = packed(block, dtype.itemsize)
    assert len(data) < len(block)
    assert np.array_equal(unpacked(data, len(block)), block)


def test_data_that_does_not_shrink_is_stored_raw():
    block = np.random.default_rng(0).integers(256, size=1 << 19, dtype=np.uint8)
    assert np.array_equal(packed(block, 2)[record.HEADER_BYTES :], block)


def test_any_flipped_byte_or_cut_is_caught():
    block = normal(256, torch.bfloat16)
    data = packed(block, 2)
    for at in range(len(data)):
        flipped = data.copy()
        flipped[at] ^= 1
        for bad in (flipped, data[:at]):
            with pytest.raises(ValueError, match="checksum"):
                unpacked(bad, len(block))


@pytest.mark.parametrize("change", [{"namespace": b"m" * 32}, {"epoch": 8}, {"key": b"j" * 32}])
def test_a_sound_record_of_another_block_is_caught(change):
    with pytest.raises(ValueError, match="checksum"):
        unpacked(packed(normal(256, torch.bfloat16), 2), 512, replace(IDENTITY, **change))
