import math
from contextlib import ExitStack

import pytest

import tierstore
from tests.conftest import settings
from tierstore.cli.scratch import ScratchDaemon


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """Tests can share it, because each has its own model."""
    with ScratchDaemon(settings(), tmp_path_factory.mktemp("daemon")) as started:
        yield started


@pytest.fixture
def client(daemon):
    with tierstore.connect(daemon.address) as connected:
        yield connected


@pytest.fixture
def model(tmp_path):
    from tests.engines.sglang.rig import write_model

    return write_model(tmp_path / "model", name=str(tmp_path))


@pytest.fixture
def engine(daemon, model, monkeypatch):
    """Start engines on the daemon: engine(kind="mla", tp_size=2, options={"tenant": "a"})."""
    from tests.engines.sglang.rig import Engine
    from tierstore.engines.sglang import weights

    monkeypatch.setattr(weights, "process_start", lambda: math.inf)  # Each engine stands for a new process.
    weights.changed.clear()
    with ExitStack() as stack:

        def start(model=model, options=None, **flags):
            started = Engine(model, {"address": daemon.address} | (options or {}), **flags)
            stack.callback(started.close)
            return started

        yield start
