import random
from contextlib import ExitStack
from importlib.util import find_spec

import pytest


class WithoutVllm(pytest.Module):
    def collect(self):
        pytest.skip("needs vLLM: tests/engines/vllm/install builds its environment", allow_module_level=True)


def pytest_pycollect_makemodule(module_path, parent):
    return None if find_spec("vllm") else WithoutVllm.from_parent(parent, path=module_path)


@pytest.fixture
def prompt(request):
    """Make prompts that share no block with any other."""
    rng = random.Random(request.node.nodeid)
    return lambda length: [rng.randrange(100, 30000) for _ in range(length)]


@pytest.fixture
def daemon(serve):
    return serve()


@pytest.fixture
def engine(daemon, tmp_path):
    """Start engines on the daemon: engine("window", block_size=16, options={"tenant": "a"})."""
    from tests.engines.vllm.engine import Engine, write_model

    model = write_model(tmp_path / "model")
    with ExitStack() as stack:

        def start(kind="full", *, model=model, options=None, **settings):
            started = Engine(kind, model, {"address": daemon.address} | (options or {}), **settings)
            stack.callback(started.close)
            return started

        yield start
