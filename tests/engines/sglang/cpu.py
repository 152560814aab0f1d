"""Lets SGLang's cache run without a GPU. Import it before SGLang. Nothing here is on the path to storage."""

import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import warnings
from pathlib import Path
from unittest.mock import MagicMock

import pytest

if not importlib.util.find_spec("sglang"):
    pytest.skip("SGLang is not installed: `make test-engines` runs these tests", allow_module_level=True)

import torch
from transformers.utils import is_torchvision_available

os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # SGLang builds its page hash with ninja.


class NoTorchvision(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """SGLang imports it for its vision models, and PyPI's build does not load beside a CPU build of torch."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "torchvision":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = MagicMock().__getattr__


if not is_torchvision_available():
    sys.meta_path.append(NoTorchvision())

with warnings.catch_warnings(action="ignore"):
    from sglang.srt.mem_cache import l2_transfer
    from sglang.srt.mem_cache.pool_host import base, common


class Done(torch.cpu.Event):
    def synchronize(self):
        pass


def skip_device_copy(self, transfers, after_stream=None):
    """The copy from device to host is a CUDA kernel. The host pages keep the random bytes that they start with."""
    return l2_transfer.TransferCompletion(Done(), Done(), False)


l2_transfer.L2TransferEngine.submit_device_to_host = skip_device_copy
common._cuda_host_register = lambda *_: None
base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0  # Or a machine with under 10 GiB free could make no host pool at all
