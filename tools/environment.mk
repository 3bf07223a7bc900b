# The virtual environment and the builds that the targets need.
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/dev
TORCH ?= torch

export PATH := $(abspath $(VENV))/bin:$(PATH)
ifeq ($(shell command -v nvidia-smi),)
# With no GPU to run on, one architecture is enough to check that the CUDA code builds.
export TORCH_CUDA_ARCH_LIST ?= 9.0
endif

# Python compiles the few modules that it imports sooner than pip compiles them all, if it may keep
# the result.
unexport PYTHONDONTWRITEBYTECODE
PIP := $(VENV)/bin/python -m pip install --quiet --no-compile
SOURCES := CMakeLists.txt setup.py pyproject.toml $(shell find csrc -type f)
SITE = $$(echo $(abspath $(VENV))/lib/*/site-packages)

.PHONY: packages build-core simulated-gpu FORCE

packages:
	@tools/need-packages g++ catch2 ccache iproute2 libopenmpi-dev openmpi-bin

$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=25.1' 'setuptools>=77' cmake ninja
	@touch $@

$(VENV)/.torch: | $(VENV)/.tools
	$(PIP) '$(TORCH)'
	@touch $@

$(VENV)/.compilers: $(VENV)/.torch FORCE
	@{ command -v mpicxx; command -v nvcc; true; } >$@.new; cmp -s $@.new $@ || mv $@.new $@

$(VENV)/.demo $(VENV)/.test $(VENV)/.lint $(VENV)/.plots $(VENV)/.sass $(VENV)/.optimizers: $(VENV)/.%: pyproject.toml $(VENV)/.torch
	$(PIP) --group $*
	@touch $@

# Installing MPI or nvcc later brings a rebuild.
$(VENV)/.package: $(SOURCES) $(VENV)/.torch $(VENV)/.compilers
	@echo "Building torch-adasum; the first time takes a few minutes."
	ADASUM_BUILD_DIR=$(abspath $(BUILD)) $(PIP) --no-build-isolation --editable .
	@touch $@

$(BUILD)/.with-tests: | packages $(VENV)/.tools
	cmake -S . -B $(BUILD) -G Ninja -DCMAKE_BUILD_TYPE=Release -DADASUM_TESTS=ON --log-level=WARNING
	@touch $@

build-core: packages $(BUILD)/.with-tests
	nice cmake --build $(BUILD) --target core_tests

$(BUILD)/.with-torch: $(VENV)/.torch | $(BUILD)/.with-tests
	@test -d $(SITE)/nvidia/cu13 || { echo "The simulated GPU needs a torch for CUDA 13."; exit 1; }
	cmake $(BUILD) --log-level=WARNING -DADASUM_TORCH_DIR=$(SITE)/torch \
	  -DADASUM_PYTHON_INCLUDE=$$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')
	@touch $@

simulated-gpu: $(VENV)/.package $(VENV)/.test $(BUILD)/.with-torch
	cmake --build $(BUILD) --target simulated_gpu
