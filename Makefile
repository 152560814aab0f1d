# Each target sets up what it needs, in virtual environments inside the checkout.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# With a CUDA build of torch and a GPU, the extra that brings the matching CuPy
CUDA_EXTRA := import torch; print(",cuda" + torch.version.cuda[:2] if torch.cuda.is_available() else "")
NVCC_PACKAGES := nvidia-cuda-nvcc==13.0.* nvidia-cuda-crt==13.0.* nvidia-nvvm==13.0.* nvidia-cuda-runtime==13.0.* nvidia-cuda-cccl==13.0.*
GPU_RESULTS ?= gpu-check.json
export PATH := $(PATH):$(CURDIR)/build/valkey/bin

.PHONY: demo demo-cluster valkey bench bench-peers stress test test-engines test-vllm test-sglang lint kernels stubs gpu-check gpu-wheels

demo: $(READY)
	$(BIN)/tierstore demo

# Three Valkey shards and two daemons on loopback
demo-cluster: $(READY) valkey
	$(BIN)/python -m bench.shared_tier

# Without valkey-server or micromamba, the tests of the shared tier are skipped.
valkey:
	command -v valkey-server || ! command -v micromamba || \
		micromamba create --quiet --yes --prefix $(CURDIR)/build/valkey --override-channels -c conda-forge valkey-server=9

bench: $(READY)
	$(BIN)/tierstore bench --plot tierstore-bench.png

bench-peers: $(READY)
	bench/peers/run $(ROWS)

stress: $(READY)
	$(BIN)/python -m tests.stress $(STRESS)

test: $(READY) valkey
	$(BIN)/pytest -q -n logical --maxprocesses 4 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "$(TORCH)"
	$(BIN)/pip install -q -e ".[dev,valkey,transformers$$($(BIN)/python -W ignore -c '$(CUDA_EXTRA)')]"
	touch $@

test-engines: test-vllm test-sglang

# Each engine has an environment of its own. PYTEST="-m ci" runs the quick part.
test-vllm test-sglang: test-%:
	PYTHON=$(PYTHON) tests/engines/$*/install .venv-$*
	.venv-$*/bin/python -m pytest -q tests/engines/$* $(PYTEST)

# Compile the kernels for A100, H100 and B200. It needs no GPU, and fetches nvcc if there is none.
kernels: $(READY)
	mkdir -p build
	command -v nvcc || $(BIN)/pip install -q --upgrade --target build/cuda $(foreach name,$(NVCC_PACKAGES),"$(name)")
	set -e; for arch in sm_80 sm_90 sm_100; do for source in kernels/*.cu; do \
		PATH="$$PATH:$(CURDIR)/build/cuda/nvidia/cu13/bin" nvcc -cubin -arch=$$arch -Werror all-warnings \
			-o build/$$(basename $$source .cu).$$arch.cubin $$source; done; done

# Generated with the oldest protobuf that setup.py allows, so that the stubs load in every newer one.
stubs:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install -q grpcio-tools==1.62.3 "setuptools<80"
	.venv-protoc/bin/python -W ignore -m grpc_tools.protoc -Itierstore/wire=proto --python_out=. --pyi_out=. \
		--grpc_python_out=. proto/tierstore.proto

# Uses the GPU machine's own torch, CuPy, transformers and pytest, and changes nothing in its environment.
# For a machine with no network, run `make gpu-wheels` elsewhere first, and bring build/wheels along.
gpu-check:
	rm -rf build/gpu
	mkdir -p build/gpu
	test -d build/wheels || $(MAKE) gpu-wheels GPU_PYTHON=$$($(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
	for wheel in build/wheels/*.whl; do $(PYTHON) -m zipfile -e $$wheel build/gpu; done
	cp -rL tierstore tests pyproject.toml build/gpu
	cd build/gpu && PYTHONPATH=$(CURDIR)/build/gpu $(PYTHON) -m tests.gpu.check $(abspath $(GPU_RESULTS))

GPU_PYTHON ?= 3.12
gpu-wheels:
	$(PYTHON) -m pip download -q --only-binary :all: --python-version $(GPU_PYTHON) -d build/wheels \
		lmdb zstandard pydantic platformdirs psutil pytimeparse2 tomlkit
