"""Shared memory between containers that share only the socket's directory."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

UNSHARE = ["unshare", "--map-root-user", "--mount", "--pid", "--ipc", "--net", "--kill-child", "--mount-proc"]
KINDS = ("mnt", "pid", "ipc", "net")

# Each gets a /run and a /dev/shm of its own, keeps its files there, and has the shared directory under its own name.
SETUP = """
mount -t tmpfs none /run; mount -t tmpfs none /dev/shm
mkdir "/run/$2"; mount --bind "$1" "/run/$2"
export TIERSTORE_ADDRESS="unix:/run/$2/sock" TMPDIR=/run XDG_RUNTIME_DIR=/run XDG_CACHE_HOME=/run
export TIERSTORE_DRAM_CAPACITY=16MiB TIERSTORE_DISK_CAPACITY=16MiB
shift 2; exec "$@"
"""

ENGINE = f"""
import json, os, sys, tierstore
from tests.data import LAYOUT, load_exact, prompt
with tierstore.connect(transport="shm") as client:
    cache, (tokens, kv) = client.cache("m", LAYOUT), prompt(1, 1024)
    if sys.argv[1] == "writer":
        cache.store(tokens, kv)
    spaces = [os.readlink(f"/proc/self/ns/{{kind}}") for kind in {KINDS}]
    print(json.dumps([client.transport, load_exact(cache, tokens, kv).tokens, spaces]))
"""


def test_one_container_loads_what_another_stored_through_a_third(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "mount", "-t", "tmpfs", "none", "/run"]).returncode:
        pytest.skip("this user may not make namespaces with unshare")

    def contained(name, *arguments):
        return [*UNSHARE, "sh", "-ec", SETUP, "sh", tmp_path, name, sys.executable, *arguments]

    with subprocess.Popen(contained("daemon", "-m", "tierstore", "serve"), stdout=subprocess.PIPE, text=True) as daemon:
        try:
            assert any(line.startswith("ready") for line in daemon.stdout)
            (inner,) = psutil.Process(daemon.pid).children()
            daemons = {os.readlink(f"/proc/{inner.pid}/ns/{kind}") for kind in KINDS}
            for name in ("writer", "reader"):
                output = subprocess.check_output(contained(name, "-c", ENGINE, name), cwd=Path(__file__).parents[2])
                transport, tokens, spaces = json.loads(output)
                assert (transport, tokens) == ("shm", 1024)
                assert daemons.isdisjoint(spaces)
        finally:
            daemon.kill()
