"""Starts tierstore's processes in a twentieth of the time, which is what makes a thousand restarts affordable.

Nearly all of a start is Python importing modules and loading compiled loops. Here this process does that once, and
each `python -m tierstore...` that it or its children run is a fork that goes straight to the module. It is still a
process of its own, with only the descriptors that it would have had.

A process that has used gRPC must not fork a client or a daemon.
"""

import ctypes
import gc
import importlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from functools import partial

import numpy as np

import tierstore
from tests.stress.prompts import NAMESPACES, Prompt
from tierstore.tiers import record

_PROGRAMS = ("cli.main", "cli.serve", "cli.terminal", "client.streams", "tiers.disk.audit", "tiers.disk.worker")
_Popen = subprocess.Popen
_SET_PARENT_DEATH_SIGNAL = 1


class _Fork(_Popen):
    def __init__(self, command, **options):
        if command[0] == sys.executable and "-m" in command:
            program = command[command.index("-m") + 1 :]
            options["preexec_fn"] = partial(_become, program, options.get("pass_fds", ()), options.get("preexec_fn"))
        super().__init__(command, **options)


def _become(program, descriptors, prepare):
    """Run in place of the `exec`, and never return."""
    status = 1
    try:
        if prepare:
            prepare()
        gc.freeze()  # The parent's objects must not close descriptors whose numbers are used again.
        gc.enable()
        kept = sorted({2, *descriptors})
        for low, high in zip(kept, [*kept[1:], os.sysconf("SC_OPEN_MAX")], strict=True):
            os.closerange(low + 1, high)
        sys.argv = list(program)
        sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
        sys.modules.pop(f"{program[0]}.__main__" if program[0] == "tierstore" else program[0], None)
        runpy.run_module(program[0], run_name="__main__")
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
        finally:
            os._exit(status)


def warm():
    """Load what the daemon, its disk processes and its clients load, and fork them from now on."""
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # Or a daemon that forks a disk process would disturb its own server
    for name in _PROGRAMS:
        importlib.import_module(f"tierstore.{name}")
    identity, block = record.Identity(b"", 0, b""), np.zeros(1024, np.uint8)
    for item_bytes in (2, 4):
        packed = record.pack(identity, block, item_bytes, np.empty(record.bound(len(block)), np.uint8))
        record.unpack(identity, packed, block)
    subprocess.Popen = _Fork
    with tempfile.TemporaryDirectory() as disk:
        settings = {"hbm": {"capacity": 0}, "dram": {"capacity": "1MiB"}, "disk": {"path": disk, "capacity": "4MiB"}}
        with tierstore.embedded(settings, timeout=120) as client:
            prompt = Prompt(NAMESPACES[0], [0])
            blocks = client.blocks(prompt.namespace)
            prompt.store(blocks)
            blocks.evict(prompt.keys, "dram")
            prompt.load(blocks)
    del client, blocks
    gc.collect()
    gc.freeze()


def fork(function, *arguments):
    """Start a process that ends with this one."""

    def bound():
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        function(*arguments)

    process = multiprocessing.get_context("fork").Process(target=bound)
    process.start()
    return process


@contextmanager
def cold(really=True):
    """Start programs in the ordinary way."""
    before, subprocess.Popen = subprocess.Popen, _Popen if really else subprocess.Popen
    try:
        yield
    finally:
        subprocess.Popen = before
