import hashlib

import numpy as np
import pytest

from tierstore import hashing


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("step", [1, 5, 6, 8, 16, 64, 1000])
def test_digests_are_sha256_of_each_prefix(monkeypatch, direct, step):
    if not direct:
        monkeypatch.setattr(hashing, "_SHA256_CALLS", None)
    words = np.random.default_rng(step).integers(1 << 32, size=21 * step - 1, dtype=np.uint32)
    expected = [hashlib.sha256(b"s" * 32 + words[: n * step].tobytes()).digest() for n in range(1, 21)]
    assert hashing.rolling_sha256(b"s" * 32, words, step) == b"".join(expected)
    assert hashing.rolling_sha256(b"s" * 32, words[: step - 1], step) == b""


def test_list_is_read_exactly():
    values = [0, True, 2**30, 2**31, 2**32 - 1]
    assert hashing.list_as_array(values).tolist() == values


@pytest.mark.parametrize("bad", [-1, 2**32, 2**63, 2**64 - 1, 2**64, 1.0, "1", None, [1]])
def test_list_with_any_other_value_is_refused_and_leaves_no_error_behind(bad):
    assert hashing.list_as_array([1, bad, 2]) is None
    assert hashing.list_as_array([1]).tolist() == [1]
