from contextlib import ExitStack

import pytest

from tierstore.cli.scratch import ScratchDaemon

SMALL = {"hbm": {"capacity": 0}, "dram": {"capacity": "64MiB"}, "disk": {"capacity": "256MiB"}}


def settings(**sections):
    """A small store's settings, with these keys changed."""
    return {name: SMALL.get(name, {}) | sections.get(name, {}) for name in {*SMALL, *sections}}


@pytest.fixture(autouse=True)
def no_address_from_the_shell(monkeypatch):
    monkeypatch.delenv("TIERSTORE_ADDRESS", raising=False)
    monkeypatch.delenv("TIERSTORE_TOKEN", raising=False)


@pytest.fixture
def serve(tmp_path):
    """Start real daemons: serve(dram={"capacity": "1MiB"})."""
    with ExitStack() as stack:
        yield lambda **sections: stack.enter_context(ScratchDaemon(settings(**sections), tmp_path))
