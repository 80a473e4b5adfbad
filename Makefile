# Every target sets up what it needs, in .venv. See docs/development.md.

PYTHON ?= python3
VENV ?= .venv
# MLX's backend on Linux: cpu, cuda12 or cuda13. On macOS these extras add nothing.
BACKEND ?= cpu
# Passed to pytest, as in: make test ARGS="-k commit_step"
ARGS ?=

BIN := $(VENV)/bin
EXTRAS := $(BACKEND),models,test,dev
BUILT := $(VENV)/.built-$(BACKEND)
MAC := $(VENV)/mac
BUILD_DIR := $(VENV)/build
CONSTRAINTS := tools/constraints.txt
MLX_VERSION := $(shell sed -n 's/^mlx==//p' $(CONSTRAINTS))
OLDEST_MLX := $(shell sed -n 's/^dependencies.*"mlx>=\([0-9.]*\)".*/\1/p' pyproject.toml)
PINS := --constraint $(CONSTRAINTS)
PIP_INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
# The package's root holds the version.
BUILD_INPUTS := CMakeLists.txt pyproject.toml tools/build_backend.py $(CONSTRAINTS) \
	mlx_commit/__init__.py $(shell find csrc)
CLANG_SOURCES = $(shell find csrc mlx_commit tests bench -name metal_stdlib -o -name '*.h' \
	-o -name '*.cpp' -o -name '*.metal' -o -name '*.cu' -o -name '*.cuh')

# MLX's Linux CPU wheel has a reference BLAS, on which a model's forward pass is many times slower.
OPENBLAS := $(firstword $(wildcard \
	/usr/lib/$(shell uname -m)-linux-gnu/libopenblas.so.0 /usr/lib64/libopenblas.so.0 \
	/usr/lib/libopenblas.so.0))
WITH_BLAS := $(if $(OPENBLAS),LD_PRELOAD="$(strip $(OPENBLAS) $(LD_PRELOAD))")

BENCH := $(WITH_BLAS) $(BIN)/python -m pytest bench -q --benchmark-columns=median,iqr,rounds \
	--benchmark-sort=mean --benchmark-name=short

# A second environment. It shares the build folder, since the SIMD kernels do not depend on MLX.
ON_OLDEST := --no-print-directory VENV=$(VENV)/oldest BUILD_DIR=$(BUILD_DIR) BACKEND=cpu \
	EXTRAS=cpu,test MLX_VERSION=$(OLDEST_MLX) PINS=mlx==$(OLDEST_MLX)

.PHONY: setup setup-nvrtc setup-oldest demo test test-oldest test-install check-mac bench \
	bench-targets figure lint generate format

setup: $(BUILT)

# For the test that compiles the CUDA kernels. Kept apart, since it has a libmlx of its own.
setup-nvrtc: setup
	$(PIP_INSTALL) --upgrade --no-deps --target $(VENV)/cuda \
		mlx-cuda-13==$(MLX_VERSION) "nvidia-cuda-nvrtc==13.*" "nvidia-cuda-runtime==13.*"

setup-oldest: setup
	$(MAKE) $(ON_OLDEST) setup

demo: setup
	$(WITH_BLAS) $(BIN)/mlx-commit fill "The capital [MASK] France is [MASK]."
	@echo
	$(WITH_BLAS) TRANSFORMERS_VERBOSITY=error $(BIN)/python examples/demo.py

# A worker for each core, unless ARGS="-n 0". Pools of BLAS threads would only get in their way.
test: setup
	$(WITH_BLAS) OPENBLAS_NUM_THREADS=1 PATH="$(abspath $(BIN)):$$PATH" \
	$(BIN)/python -m pytest --numprocesses logical --dist worksteal $(ARGS)

# The served builds run the kernels in another process, without MLX.
test-oldest: setup-oldest
	$(MAKE) $(ON_OLDEST) test ARGS='tests/conformance -k "not (metal or cuda or served)" $(ARGS)'

test-install: setup
	$(WITH_BLAS) $(BIN)/python -m pytest tests/install/scenarios.py $(ARGS)

# On Linux: builds the native modules for macOS arm64, and checks their symbols.
check-mac: setup $(MAC)/.installed
	PYTHONPATH=$(MAC)/tools $(BIN)/python tools/check_mac_build.py $(MAC)/wheel/mlx $(MAC)/build

bench: setup
	$(BENCH) $(ARGS)

bench-targets: setup
	$(BENCH) --ignore bench/test_ops.py $(ARGS)

figure: setup
	$(WITH_BLAS) $(BIN)/python tools/draw_edit.py docs/images/edit.png

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CLANG_SOURCES)

# It does not wait for setup, since the native modules may not build until their header is right.
generate:
	$(BIN)/python -m mlx_commit.contract > $(VENV)/contract.h
	cp $(VENV)/contract.h csrc/simd/contract.h

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CLANG_SOURCES)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or \
		sys.exit("Python 3.11 or later is needed. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# ziglang is clang with macOS's headers, and lief reads what it links.
$(MAC)/.installed: $(CONSTRAINTS) | $(BIN)/pip
	$(PIP_INSTALL) --upgrade --no-compile --target $(MAC)/tools "ziglang==0.17.*" "lief==1.*"
	$(PIP_INSTALL) --upgrade --no-compile --no-deps --target $(MAC)/wheel \
		--platform macosx_14_0_arm64 mlx-metal==$(MLX_VERSION)
	@touch $@

$(BUILT): $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing into $(VENV) and building the native modules. The first time takes minutes."
	MLX_COMMIT_BUILD_FOR=$(MLX_VERSION) SKBUILD_CMAKE_DEFINE=MLX_COMMIT_STRICT=ON \
	SKBUILD_BUILD_DIR=$(BUILD_DIR) \
	$(PIP_INSTALL) $(PINS) --editable ".[$(EXTRAS)]"
	@touch $@
