import ctypes
import shutil
import subprocess
from importlib import resources

import numpy as np
import pytest

from tests.copy.plans import SHAPES, check_on_host
from tierstore.copy import cpu
from tierstore.copy.segments import Segments

# The kernel's threads share nothing, so running them one after another on the CPU checks its arithmetic.
ON_THE_HOST = """
#define __device__
#define __global__
struct alignas(16) uint4 { unsigned x, y, z, w; };
static struct { unsigned x; } blockIdx, threadIdx, blockDim = {64}, gridDim = {3};
%s
extern "C" void launch(const Piece* pieces, unsigned long long count) {
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) copy_pieces(pieces, count);
}
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    library = tmp_path_factory.mktemp("kernel") / "copy.so"
    source = ON_THE_HOST % resources.files("tierstore").joinpath("kernels/copy.cu").read_text()
    flags = ["-O1", "-shared", "-fPIC", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    subprocess.run(["g++", *flags, "-x", "c++", "-", "-o", library], input=source, text=True, check=True)
    launch = ctypes.CDLL(str(library)).launch
    return lambda plan: launch(ctypes.c_void_p(plan.ctypes.data), ctypes.c_uint64(len(plan)))


@pytest.mark.parametrize("load", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_cpu_copies_exactly_the_planned_bytes(shape, load):
    check_on_host(lambda plan: cpu.copy(plan, threads=3), shape, load)


@pytest.mark.parametrize("shape", SHAPES)
def test_kernel_source_copies_exactly_the_planned_bytes(kernel, shape):
    check_on_host(kernel, shape, load=True)


def test_extents_of_another_size_are_refused():
    with pytest.raises(ValueError, match="do not match"):
        Segments.of([[4096]], [0], 64).plan(8192, np.array([[0, 128]]), load=True)
