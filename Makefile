# Every target sets up what it needs in $(VENV), and repeats only what is out of date.
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
PY := $(VENV)/bin/python
CXX_FILES = $(shell git ls-files '*.h' '*.cpp' '*.cu' '*.cuh')

.PHONY: demo test test-install test-cuda stress gpu-check lint format bench build

demo: $(VENV)/.group-demo build
	$(PY) examples/train_ssd.py

test: $(VENV)/.group-test build
	$(PY) -m pytest $(ARGS)

# Compiles everything again for each route. Needs a package index, qemu, an aarch64 g++ and clang.
# OTHER_ENVS lists virtual environments with other builds of torch, such as a CPU-only one.
OTHER_ENVS ?= build/torch-2.10
test-install: $(VENV)/.group-test build $(OTHER_ENVS)
	$(PY) -m pip install --quiet uv
	DETOPS_EVERY_ROUTE=1 DETOPS_OTHER_ENVS="$(abspath $(OTHER_ENVS))" $(PY) -m pytest \
		tests/test_install.py tests/test_platforms.py tests/test_deployment.py $(ARGS)

build/torch-%:
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet "torch==$*.*" || { rm -r $@; false; }

# Needs no GPU: compiles for the oldest and a recent architecture, and runs the SIMT shim.
test-cuda: $(VENV)/.group-test build
	$(PY) -m tests.nvcc 7.5 9.0
	$(PY) -m tests.simt --coverage --numprocesses=auto --maxprocesses=4 --dist=worksteal $(ARGS)

# The property tests with other seeds under ASan and UBSan, then the threaded ones under TSan.
stress: $(VENV)/.group-test build
	$(PY) -m tests.stress $(ARGS)

# Installs nothing, so that it works without a network.
gpu-check:
	$(PYTHON) -m tests.gpu_check $(ARGS)

bench: $(VENV)/.group-bench build
	-$(MAKE) $(VENV)/.group-powerboxes
	$(PY) -m benchmarks $(ARGS)

lint: $(VENV)/.group-lint
	$(PY) -m ruff check
	$(PY) -m ruff format --check
	$(PY) -m mypy
	$(VENV)/bin/clang-format --dry-run -Werror $(CXX_FILES)

format: $(VENV)/.group-lint
	$(PY) -m ruff check --fix-only
	$(PY) -m ruff format
	$(VENV)/bin/clang-format -i $(CXX_FILES)

build: $(VENV)/.installed
	$(PY) setup.py --quiet build_ext --inplace

$(VENV)/.installed: $(VENV)/.group-build
	$(PY) -m pip install --quiet --no-build-isolation --editable .
	touch $@

$(VENV)/.group-%: pyproject.toml | $(PY)
	$(PY) -m pip install --quiet "pip>=25.1"
	$(PY) -m pip install --group $*
	touch $@

$(PY):
	$(PYTHON) -m venv $(VENV)
