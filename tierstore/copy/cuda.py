"""Runs a copy plan on a GPU, and makes memory reachable from one. All use of CuPy is in this file."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import resources
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore.copy.segments import Plan

INSTALL = "install tierstore's cuda12 or cuda13 extra, whichever matches torch.version.cuda"

_THREADS = 512
_BLOCKS_OVER_PCIE = 16  # The link is the limit, so leave the other SMs to the engine
_BLOCKS_PER_SM = 2
_REGISTER_PORTABLE_MAPPED = 3


class CudaError(RuntimeError):
    """A CUDA call failed."""


def _cupy() -> Any:
    if not find_spec("cupy"):
        raise ImportError(f"CUDA tensors need CuPy: {INSTALL}")
    import cupy

    return cupy


def why_no_gpu() -> str | None:
    """None if this process can use a GPU."""
    if not find_spec("cupy"):
        return "CuPy is not installed"
    try:
        return None if _cupy().cuda.runtime.getDeviceCount() else "no GPU is visible"
    except Exception as error:  # A broken install must not keep the other tiers from starting.
        return f"CuPy finds no usable GPU: {' '.join(str(error).split())[:200]}"


def _ask_driver(index: int, function: str, arguments: Callable[[ctypes.c_int], tuple[Any, ...]]) -> None:
    driver, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if status := driver.cuDeviceGet(ctypes.byref(device), index) or driver[function](*arguments(device)):
        raise CudaError(f"{function} failed on GPU {index}: CUDA driver error {status}")


def _uuid(index: int) -> str:
    """From the driver, because CuPy reads these bytes as a C string."""
    uuid = ctypes.create_string_buffer(16)
    _ask_driver(index, "cuDeviceGetUuid_v2", lambda device: (uuid, device))
    return uuid.raw.hex()


def _has_context(index: int) -> bool:
    flags, active = ctypes.c_uint(), ctypes.c_int()
    _ask_driver(index, "cuDevicePrimaryCtxGetState", lambda device: (device, ctypes.byref(flags), ctypes.byref(active)))
    return bool(active.value)


@contextmanager
def _as_cuda_error(index: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # CuPy's errors have no common base.
        raise CudaError(f"CUDA failed on GPU {index}: {error}") from error


@cache
def gpu(index: int) -> "Gpu":
    return Gpu(index)


def find_gpu(uuid: str) -> "Gpu | None":
    """Indices differ from one process to the next, with CUDA_VISIBLE_DEVICES. UUIDs do not."""
    return next((gpu(i) for i in range(_cupy().cuda.runtime.getDeviceCount()) if gpu(i).uuid == uuid), None)


class Gpu:
    """One device. Each thread copies on its own stream, which does not synchronise with the default one.

    Choosing a device gives the process a context there, which takes memory from that GPU's engine. So none is chosen
    just to describe it, or to go back to one that the process has never used.
    """

    def __init__(self, index: int) -> None:
        self._cupy, self.index = _cupy(), index
        self._runtime = self._cupy.cuda.runtime
        with _as_cuda_error(index):
            properties = self._runtime.getDeviceProperties(index)
        self.uuid = _uuid(index)
        self.memory_bytes: int = properties["totalGlobalMem"]
        self._blocks_on_device = properties["multiProcessorCount"] * _BLOCKS_PER_SM
        source = resources.files("tierstore").joinpath("kernels/copy.cu").read_text(encoding="utf-8")
        self._kernel = self._cupy.RawKernel(source, "copy_pieces")
        self._local = threading.local()

    @contextmanager
    def _current(self) -> Iterator[None]:
        with _as_cuda_error(self.index):
            previous = self._runtime.getDevice()
            self._runtime.setDevice(self.index)
            try:
                yield
            finally:
                if previous != self.index and _has_context(previous):
                    self._runtime.setDevice(previous)

    def copy(self, plan: Plan, *, over_pcie: bool) -> None:
        """Return when every byte is copied. Work that produces the source must have ended."""
        if not len(plan):
            return
        with self._current():
            if not hasattr(self._local, "stream"):
                self._local.stream = self._cupy.cuda.Stream(non_blocking=True)
            with self._local.stream as stream:
                blocks = min(_BLOCKS_OVER_PCIE if over_pcie else self._blocks_on_device, -(-len(plan) * 32 // _THREADS))
                try:
                    pieces = self._cupy.asarray(plan)
                    self._kernel((blocks,), (_THREADS,), (pieces, np.uint64(len(plan))))
                finally:
                    stream.synchronize()

    def allocate(self, size: int) -> tuple[int, bytes]:
        """A plain cudaMalloc allocation, the only kind that CUDA IPC can share: its address and handle."""
        with self._current():
            address = self._runtime.malloc(size)
            return address, bytes(self._runtime.ipcGetMemHandle(address))

    def free(self, address: int) -> None:
        with self._current():
            self._runtime.free(address)

    def open_shared(self, handle: bytes) -> int:
        with self._current():
            return int(self._runtime.ipcOpenMemHandle(handle))

    def close_shared(self, address: int) -> None:
        with self._current():
            self._runtime.ipcCloseMemHandle(address)

    def pinned_array(self, size: int) -> NDArray[np.uint8]:
        with self._current():
            return np.frombuffer(self._cupy.cuda.alloc_pinned_memory(size), np.uint8, size)

    def pin(self, address: int, size: int) -> None:
        """Let kernels on every GPU reach host memory at its host address."""
        with self._current():
            self._runtime.hostRegister(address, size, _REGISTER_PORTABLE_MAPPED)
            if self._runtime.pointerGetAttributes(address).devicePointer != address:
                self._runtime.hostUnregister(address)
                raise RuntimeError("this GPU cannot reach pinned memory at its host address")

    def unpin(self, address: int) -> None:
        with self._current():
            self._runtime.hostUnregister(address)
