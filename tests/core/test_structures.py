"""The flat-array structures, each held to a plain model under seeded random operations."""

import numpy as np
import pytest

from tierstore.core.heap import Heap
from tierstore.core.index import ABSENT, Index
from tierstore.core.space import Space


def keys_of(numbers):
    keys = np.zeros((len(numbers), 4), np.uint64)
    keys[np.arange(len(numbers)), numbers % 4] = numbers + 1
    return keys


@pytest.mark.parametrize("seed", range(3))
def test_index_agrees_with_a_dict(seed):
    random, index, model = np.random.default_rng(seed), Index(), {}
    for _ in range(400):
        namespace, numbers = int(random.integers(1, 4)), random.choice(500, random.integers(60), replace=False)
        rows = index.find(namespace, keys_of(numbers))
        assert rows.tolist() == [model.get((namespace, n), ABSENT) for n in numbers]
        if random.random() < 0.6:
            new = numbers[rows == ABSENT]
            model |= {(namespace, n): row for n, row in zip(new, index.add(namespace, keys_of(new)), strict=True)}
        else:
            index.remove(rows[rows != ABSENT])
            model = {name: row for name, row in model.items() if row not in rows}
        assert len(set(model.values())) == len(model)
    assert index.size <= 2048


@pytest.mark.parametrize("seed", range(3))
def test_heap_agrees_with_sorting(seed):
    random, index, model = np.random.default_rng(seed), Index(), {}
    everyone = index.add(1, keys_of(np.arange(200)))
    index.depth[everyone] = random.permutation(200)
    heap = Heap(index)
    heap.grow(index.size)
    for _ in range(300):
        rows = random.choice(everyone, random.integers(30), replace=False)
        if random.random() < 0.6:
            ranks = random.integers(20, size=len(rows))
            heap.put(rows, ranks)
            model |= zip(rows.tolist(), ranks.tolist(), strict=True)
        else:
            heap.remove(rows[heap.has(rows)])
            model = {row: rank for row, rank in model.items() if row not in rows}
        assert heap.lowest(25).tolist() == sorted(model, key=lambda row: (model[row], -int(index.depth[row])))[:25]


@pytest.mark.parametrize("seed", range(3))
def test_blocks_of_mixed_sizes_never_overlap_and_fill_the_arena(seed):
    random, capacity = np.random.default_rng(seed), 1 << 20
    space, held, owned, fills = Space(capacity), [], np.zeros(capacity, bool), []

    def mark(place, size, taken):
        extents = space.extents(np.array([place]), size)
        assert extents[:, 1].sum() == size
        for offset, length in extents:
            assert (owned[offset : offset + length] != taken).all()
            owned[offset : offset + length] = taken

    for _ in range(3000):
        size = int(random.choice([768, 1440, 4392, 8192, 20480]))
        while not len(places := space.take(int(random.integers(1, 5)), size)):
            fills.append(1 - space.free / capacity)
            victim = held.pop(random.integers(len(held)))
            mark(*victim, taken=False)
            space.give(np.array(victim[:1]), victim[1])
        for place in places.tolist():
            mark(place, size, taken=True)
            held.append((place, size))
    assert space.free == capacity - owned.sum()
    assert min(fills) >= 0.9
