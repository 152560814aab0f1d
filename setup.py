"""Package metadata. Version ranges are wide, so that installing beside an engine moves none of its pins."""

from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="tierstore",
    version="0.1.0",
    description="A KV cache for LLM prompts, in GPU memory, host RAM and on disk",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=find_packages(include=["tierstore", "tierstore.*"]),
    # tierstore/kernels is a link to kernels/, which is not a package: transformers imports one of that name.
    package_data={
        "tierstore": ["py.typed", "profiles.toml", "kernels/*.cu"],
        "tierstore.server": ["page/*"],
        "tierstore.wire": ["*.pyi"],
    },
    install_requires=[
        "grpcio>=1.62",
        "lmdb>=3.1",
        "matplotlib>=3.7",
        "numba>=0.60",
        "numpy>=1.26",
        "platformdirs>=3",
        "prometheus-client>=0.20",
        "protobuf>=4.25",
        "psutil>=5.9",
        "pydantic>=2.10",
        "pytimeparse2>=1.7",
        "rich>=13",
        "torch>=2.4",
        "tomlkit>=0.12",
        "typer>=0.16",
        "xxhash>=3",
        "zstandard>=0.22",
    ],
    extras_require={
        "cuda12": ["cupy-cuda12x>=14"],
        "cuda13": ["cupy-cuda13x>=14"],
        "transformers": ["transformers>=5.17"],
        "valkey": ["valkey>=6.2,<7"],
        "dev": [
            "build",
            "grpcio-health-checking",
            "grpcio-reflection",
            "libvalkey",
            "mypy",
            "playwright",
            "pytest",
            "pytest-timeout",
            "pytest-xdist",
            "pyyaml",
            "ruff",
            "setuptools>=70.1",
            "trustme",
            "types-grpcio",
            "types-protobuf",
            "types-psutil",
        ],
    },
    entry_points={
        "console_scripts": ["tierstore = tierstore.cli.main:main"],
        "vllm.general_plugins": ["tierstore = tierstore.engines.vllm:register"],
    },
)
