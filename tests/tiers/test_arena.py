import os
from pathlib import Path

import numpy as np

from tierstore.tiers import arena


def mappings():
    return Path("/proc/self/maps").read_text().count("tierstore-dram")


def test_owner_keeps_what_a_client_wrote_before_it_prepared_the_pages():
    descriptor = arena.create((5 << 20) + 3)
    owner, client = arena.Arena(descriptor, owner=True), arena.Arena(descriptor)
    os.close(descriptor)
    client.bytes[::8191] = 7
    owner.prepare(np.array([[0, len(owner.bytes)]]))
    client.bytes[-1] = 9
    assert (owner.bytes[::8191] == 7).all() and owner.bytes[-1] == 9
    assert np.count_nonzero(owner.bytes) == len(owner.bytes[::8191]) + 1


def test_arena_is_unmapped_with_the_last_view_of_it():
    descriptor = arena.create(1 << 20)
    view = arena.Arena(descriptor).bytes[5:].data
    os.close(descriptor)
    mapped = mappings()
    view[0] = 1
    del view
    assert mappings() == mapped - 1
