from contextlib import ExitStack

import pytest

from tierstore.cli.scratch import ScratchDaemon
from tierstore.config import load_config
from tierstore.inprocess import client_of
from tierstore.server.store import Store

SMALL = {"hbm": {"capacity": 0}, "dram": {"capacity": "64MiB"}, "disk": {"capacity": "256MiB"}}


def settings(**sections):
    """A small store's settings, with these keys changed."""
    return sections | {name: section | sections.get(name, {}) for name, section in SMALL.items()}


@pytest.fixture(autouse=True)
def no_address_from_the_shell(monkeypatch):
    monkeypatch.delenv("TIERSTORE_ADDRESS", raising=False)
    monkeypatch.delenv("TIERSTORE_TOKEN", raising=False)


@pytest.fixture
def serve(tmp_path):
    """Start real daemons: serve(dram={"capacity": "1MiB"})."""
    with ExitStack() as stack:
        yield lambda **sections: stack.enter_context(ScratchDaemon(settings(**sections), tmp_path))


class Clock:
    def __init__(self):
        self.seconds = 1_800_000_000.0

    def __call__(self):
        return self.seconds


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def embed(tmp_path, clock):
    """Open stores in this process, on one directory and the `clock` fixture: embed(dram={"ttl": 10})."""
    with ExitStack() as stack:

        def open_store(timeout=20, **sections):
            sections["disk"] = {"path": tmp_path / "disk"} | sections.get("disk", {})
            return stack.enter_context(client_of(Store(load_config(settings(**sections)), clock), timeout))

        yield open_store
