"""Random copies, and what they should give."""

import numpy as np

from tierstore.copy.segments import Segments

SHAPES = [(seed, unit, longest) for seed, unit in enumerate([1, 4, 16, 64]) for longest in (50, 200_000 // unit)]


def random_copy(seed, unit, longest):
    """Scattered pages and arena extents, whose addresses and lengths are multiples of `unit`.

    Returns a function from the two base addresses to a plan, the size of both buffers, and matching byte positions.
    """
    random = np.random.default_rng(seed)
    lengths = random.integers(1, longest, 5) * unit
    offsets = np.cumsum(lengths + unit) - lengths
    stride = int(offsets[-1] + lengths[-1])
    pages = random.permutation(16)[:12].reshape(6, 2) * stride
    here = np.concatenate(
        [np.arange(n) + page + at for page in pages.flat for at, n in zip(offsets, lengths, strict=True)]
    )
    sizes = np.diff(np.unique([0, *random.integers(len(here) // unit, size=6) * unit, len(here)]))
    extents = np.stack([16 * stride - np.cumsum(sizes + unit), sizes], axis=1)
    there = np.concatenate([np.arange(size) + offset for offset, size in extents])

    def plan(own, arena, load):
        return Segments.of(pages + own, offsets, lengths).plan(arena, extents, load=load)

    return plan, 16 * stride, here, there


def check_on_host(copy, shape, load):
    plan, size, here, there = random_copy(*shape)
    own, arena = np.random.default_rng(0).integers(256, size=(2, size), dtype=np.uint8)
    expected = np.stack([own, arena])
    if load:
        expected[0, here] = arena[there]
    else:
        expected[1, there] = own[here]
    copy(plan(own.ctypes.data, arena.ctypes.data, load))
    assert np.array_equal(np.stack([own, arena]), expected)
