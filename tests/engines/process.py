"""An engine's HTTP server, in processes of its own."""

import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import requests

import tierstore
from tests import data

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SET_PARENT_DEATH_SIGNAL = 1


def eventually(check, seconds=60):
    """With more patience than a daemon's tests need."""
    return data.eventually(check, seconds)


def stats(daemon):
    with tierstore.connect(daemon.address) as client:
        return client.stats()


class EngineProcess:
    """It is launched at once, and `with` waits until it is ready."""

    def __init__(self, module, arguments, environment):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._directory = tempfile.TemporaryDirectory(prefix="engine-")
        self._log = Path(self._directory.name, "log")
        command = [sys.executable, "-m", module, *map(str, arguments), "--host", "127.0.0.1", "--port", str(port)]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command,
                env=environment,
                cwd=self._directory.name,
                stdout=log,
                stderr=log,
                process_group=0,
                preexec_fn=partial(ctypes.CDLL(None).prctl, SET_PARENT_DEATH_SIGNAL, int(signal.SIGTERM)),
            )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait(self):
        def ready():
            assert self._process.poll() is None, f"the server did not start:\n{self.log[-40000:]}"
            time.sleep(0.2)
            with suppress(requests.ConnectionError):
                return requests.get(f"{self.url}/health", timeout=10).ok

        eventually(ready, 600)

    def __enter__(self):
        try:
            self.wait()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._directory.cleanup()

    def post(self, path, body=None, **options):
        reply = requests.post(self.url + path, json=body, timeout=240, **options)
        assert reply.ok, f"{reply.text}\n{self.log[-10000:]}"
        return reply

    def metric(self, name, **labels):
        lines = re.findall(rf"^{name}{{(.*)}} (\S+)$", requests.get(f"{self.url}/metrics", timeout=10).text, re.M)
        assert lines, f"there is no metric {name}"
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        return sum(float(value) for found, value in lines if all(label in found for label in wanted))
