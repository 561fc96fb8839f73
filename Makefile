# Needs Python, a C++20 compiler and make. Everything else is installed into $(VENV).

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/dev
TORCH ?= torch==2.16.0 torchvision==0.29.2
# A compiler that includes torch takes up to 2 GB, so more than 8 of them outgrow a laptop.
JOBS ?= $(shell $(PYTHON) -c "import os; print(min(os.cpu_count(), 8))")
# OFF compiles file by file, which is quicker once you are editing C++.
UNITY ?= ON
CMAKE_FLAGS ?=

BIN := $(abspath $(VENV))/bin
# Python compiles the few modules that are imported, once; pip would compile them all.
unexport PYTHONDONTWRITEBYTECODE
# DeepSpeed would compile its operators while pip installs it.
export DS_BUILD_OPS = 0
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# CMake builds the extension into python/rankone, so the editable install need only point there.
INSTALL_EXTRAS := $(PIP) $(TORCH) --no-build-isolation --editable
CONFIGURE := $(BIN)/cmake -S . -G Ninja -DCMAKE_MAKE_PROGRAM=$(BIN)/ninja \
	-DPython_EXECUTABLE=$(BIN)/python -DRANKONE_UNITY=$(UNITY)
CUDA_ROOT := $(patsubst %/bin/nvcc,%,$(realpath $(shell command -v nvcc)))
CPP_FILES = $(shell find include src tests examples docs -name '*.h' -o -name '*.cpp' -o -name '*.cu')

.PHONY: build demo build-tests test test-trainers lint tidy format sanitize clang aarch64 install-test install
.PHONY: wheel docs test-recipes test-deepspeed packages stand-in gpu-check clean

$(VENV)/.tools: constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(PIP) $(TORCH) scikit-build-core cmake ninja
	touch $@

$(VENV)/.recipes: pyproject.toml $(VENV)/.tools
	$(INSTALL_EXTRAS) '.[vision]'
	touch $@

# fastai is in no extra, since it brings torchvision.
$(VENV)/.trainers: BESIDES = fastai
$(VENV)/.test $(VENV)/.trainers $(VENV)/.docs $(VENV)/.lint: $(VENV)/.%: $(VENV)/.recipes
	$(INSTALL_EXTRAS) '.[$*]' $(BESIDES)
	touch $@

packages: $(VENV)/.test $(VENV)/.trainers $(VENV)/.docs $(VENV)/.lint

.DEFAULT_GOAL := build
build: $(VENV)/.recipes
	$(CONFIGURE) -B $(BUILD) -DRANKONE_PYTHON=ON $(CMAKE_FLAGS)
	$(BIN)/cmake --build $(BUILD) -j $(JOBS) --target _C

demo: build
	$(BIN)/rankone compare lm

build-tests: $(VENV)/.tools
	$(CONFIGURE) -B $(BUILD) -DRANKONE_PYTHON=ON -DRANKONE_TESTS=ON $(CMAKE_FLAGS)
	$(BIN)/cmake --build $(BUILD) -j $(JOBS)

PYTEST = RANKONE_BUILD_DIR=$(abspath $(BUILD)) OMP_NUM_THREADS=1 $(BIN)/pytest -q
test: $(VENV)/.test build-tests
	$(BIN)/ctest --test-dir $(BUILD) -j $(JOBS) --output-on-failure
	$(PYTEST) -n $(JOBS) --dist loadfile --ignore tests/python/recipes
	$(MAKE) stand-in gpu-rehearse

# `rankone train` and `rankone compare`, whose tests train models in processes of their own.
test-recipes: $(VENV)/.test build-tests
	$(PYTEST) -n $(JOBS) --dist loadfile tests/python/recipes

# The tests that a device can change, on the stand-in for one: as itself, and then as "mps".
stand-in: $(VENV)/.test build-tests
	$(PYTEST) --quick --device standin
	$(PYTEST) --quick --device standin-as-mps --one-of-each

# The tests that run other libraries' trainers. DeepSpeed looks for ninja on PATH.
TRAINERS_PYTEST = PATH="$(BIN):$$PATH" OMP_NUM_THREADS=1 $(BIN)/pytest -q
test-trainers: $(VENV)/.trainers build
	$(TRAINERS_PYTEST) tests/trainers
	$(TRAINERS_PYTEST) --quick tests/deepspeed

test-deepspeed: $(VENV)/.trainers build
	$(TRAINERS_PYTEST) tests/deepspeed

# The manual, and the tests that run its examples.
docs: $(VENV)/.docs build
	$(BIN)/mkdocs build --strict --site-dir build/site
	OMP_NUM_THREADS=1 $(BIN)/pytest -q tests/docs

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/mypy
	$(MAKE) tidy

tidy: $(VENV)/.lint
	$(CONFIGURE) -B build/tidy -DRANKONE_PYTHON=ON -DRANKONE_TESTS=ON -DRANKONE_CUDA=OFF \
		-DRANKONE_UNITY=ON
	PATH=$(BIN):$$PATH run-clang-tidy.py -quiet -j $(JOBS) -p build/tidy \
		-extra-arg=-Wno-unknown-warning-option '^(?!.*_deps)'
ifneq ($(CUDA_ROOT),)
	$(BIN)/clang-tidy -quiet src/kernels/cuda/backend.cu -- -x cuda --cuda-host-only -nocudalib \
		--cuda-path=$(CUDA_ROOT) -Wno-unknown-cuda-version -std=c++20 -Isrc -DRANKONE_CUDA_VERSION='""' \
		-isystem $(CUDA_ROOT)/include/cccl -isystem $(wildcard $(VENV)/lib/*/site-packages/torch/include)
endif

format: $(VENV)/.lint
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP_FILES)

sanitize: $(VENV)/.recipes
	$(CONFIGURE) -B build/sanitize -DRANKONE_TESTS=ON -DRANKONE_SANITIZE=ON -DRANKONE_CUDA=OFF \
		-DCMAKE_BUILD_TYPE=None $(CMAKE_FLAGS)
	$(BIN)/cmake --build build/sanitize -j $(JOBS)
	$(BIN)/ctest --test-dir build/sanitize -j $(JOBS) --output-on-failure

# What pip builds, and the libtorch front end. No cache can be made, so pip's binary has to fit.
clang: $(VENV)/.tools
	CXX=clang++ CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(PIP) --no-build-isolation \
		--no-deps --upgrade --target build/clang/site -Cbuild-dir=build/clang/cmake \
		-Ccmake.define.RANKONE_FRONTEND=ON -Ccmake.define.RANKONE_WERROR=ON .
	$(BIN)/python tests/python/bare_environment.py build/clang/bare torch
	PYTHONPATH=build/clang/site RANKONE_CACHE=/dev/null OMP_WAIT_POLICY=passive \
		build/clang/bare/bin/python -m rankone check --device cpu

aarch64: $(VENV)/.tools
	$(BIN)/cmake -S tests/cpp/aarch64 -B build/aarch64 -G Ninja -DCMAKE_MAKE_PROGRAM=$(BIN)/ninja \
		-DRANKONE_TORCH_ROOT=$(wildcard $(abspath $(VENV))/lib/*/site-packages/torch)
	$(BIN)/cmake --build build/aarch64 -j $(JOBS)
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/aarch64/kernel_tests --gtest_brief=1

# What packs and installs rankone. It has no torch.
PACKAGING ?= $(abspath build)/packaging-$(shell $(PYTHON) -c "import sys; print(sys.implementation.cache_tag)")
$(PACKAGING)/.tools: constraints.txt
	$(PYTHON) -m venv $(PACKAGING)
	$(PACKAGING)/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --upgrade \
		auditwheel build cmake ninja patchelf pip scikit-build-core uv
	touch $@

build/torch-%/torch: | $(PACKAGING)/.tools
	$(PACKAGING)/bin/python -m pip install --quiet --no-compile --no-deps --target $(@D) torch==$*

# A wheel for $(PYTHON) in dist/, with a binary for each of these versions of torch. Linux only.
TORCHES ?= 2.11.0 2.16.0
wheel: $(PACKAGING)/.tools $(TORCHES:%=build/torch-%/torch)
	$(PACKAGING)/bin/python cmake/binary_wheel.py dist $(filter %/torch,$^)

# Installs the last commit as users do. It downloads each torch, and compiles through ccache.
install-test: $(PACKAGING)/.tools
	$(PACKAGING)/bin/python tests/install_test.py $(TORCHES)

# The C++ library and its CMake package.
PREFIX ?= $(abspath build/install)
install: build
	$(BIN)/cmake --build $(BUILD) -j $(JOBS) --target rankone
	$(BIN)/cmake --install $(BUILD) --prefix $(PREFIX)

# These use the torch, scikit-build-core, CMake and pytest that $(PYTHON) already has, and no network.
DEVICE ?= cuda
GPU_SITE ?= $(abspath build/gpu/site)
GPU_VARIABLES = PYTHONPATH=$(GPU_SITE) RANKONE_CACHE=$(abspath build/gpu/cache)
GPU_PYTHON = $(GPU_VARIABLES) $(PYTHON)
GPU_PYTEST_FLAGS ?=
# Where there is an nvcc, kernels that do not compile are a failure. Without one, they are left out.
GPU_KERNELS = $(and $(filter cuda%,$(DEVICE)),$(CUDA_ROOT)$(wildcard $(CUDA_HOME)/bin/nvcc /usr/local/cuda/bin/nvcc))
GPU_ARCHITECTURE = $(shell $(PYTHON) -c \
	"import torch; print(*torch.cuda.get_device_capability('$(DEVICE)'), sep='.')")

.PHONY: gpu-build gpu-verify gpu-test gpu-bench gpu-all gpu-rehearse gpu-sanitize
gpu-build:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade \
		--target $(GPU_SITE) -Cbuild-dir=build/gpu/cmake .
	$(if $(GPU_KERNELS),TORCH_CUDA_ARCH_LIST="$(or $(TORCH_CUDA_ARCH_LIST),$(GPU_ARCHITECTURE))" \
		$(GPU_PYTHON) -m rankone build --cuda)

# The stages of gpu-check, after gpu-build. The tests run even if the check fails, to say more.
gpu-check: gpu-build
	$(MAKE) --keep-going --jobs=1 gpu-verify gpu-test

gpu-verify:
	$(GPU_PYTHON) -m rankone check --device $(DEVICE)

gpu-test:
	$(GPU_PYTHON) -m pytest -q -rfEs --device $(DEVICE) $(GPU_PYTEST_FLAGS)

# Few contenders, since each keeps its own state for a billion weights.
gpu-bench:
	$(GPU_PYTHON) -m rankone bench --device $(DEVICE) --models vit-b llama-1b \
		--steps muon robn lion adamw --contenders rankone-portable torch torch-fused

# Everything that a GPU can tell us, whichever part fails. The timings come before the long tests.
gpu-all: gpu-build
	$(MAKE) --keep-going --jobs=1 gpu-verify gpu-bench gpu-test

# gpu-check in short: on the CPU, with the checkout's binary, and no package but torch and pytest.
gpu-rehearse:
	$(BIN)/python tests/python/bare_environment.py build/bare torch pytest
	$(MAKE) --old-file=gpu-build gpu-check DEVICE=cpu PYTHON=$(abspath build/bare/bin/python) \
		GPU_SITE=$(abspath python) GPU_PYTEST_FLAGS=--one-of-each

gpu-sanitize: gpu-build
	for tool in memcheck racecheck initcheck synccheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(GPU_VARIABLES) compute-sanitizer --tool $$tool \
			--error-exitcode 1 $(PYTHON) tests/python/every_cuda_kernel.py || exit; \
	done

clean:
	rm -rf build python/rankone/_C.*.so python/rankone/_C.json python/rankone/.build
