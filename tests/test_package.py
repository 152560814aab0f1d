"""What gets installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

PROGRAM = """
import importlib.resources, os, sys, torch, tierstore
source = importlib.resources.files("tierstore") / "kernels/copy.cu"
assert tierstore.__file__.startswith(sys.argv[1]) and str(source).startswith(sys.argv[1]) and source.is_file()
with tierstore.embedded({"dram": {"capacity": "8MiB"}, "disk": {"path": "disk"}}) as client:
    cache = client.cache("m", tierstore.Layout(1, 1, 8, torch.float32))
    cache.store(range(64), torch.ones(1, 2, 64, 1, 8))
    cache.evict(range(64), "dram")
    print(cache.load(range(64)).tiers["disk"])
"""


def test_wheel_works_outside_the_checkout_with_its_kernels(tmp_path):
    """The wheel is built from the source archive. Nothing in it is compiled yet, so this is also a first start."""
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "*.egg-info")
    )
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    shutil.unpack_archive(next(source.glob("dist/*.whl")), site, "zip")
    shutil.rmtree(source)
    environment = os.environ | {"PYTHONPATH": str(site)}
    assert subprocess.check_output([sys.executable, "-c", PROGRAM, site], cwd=tmp_path, env=environment) == b"64\n"
