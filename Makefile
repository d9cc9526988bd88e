# Each target installs what it lacks. VENV=folder uses a Python environment as it is.
VENV ?= .venv
PREFIX ?= /usr/local
JOBS ?= $(shell nproc)

PYTHON = $(VENV)/bin/python
C_FOLDERS = include src kernels cli examples tests
C_FILES = $(shell find $(C_FOLDERS) -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')

# PyTorch brings an NVRTC, which serves where the library finds none of its own.
HAS_NVRTC = $(PYTHON) -c 'from ctypes import *; \
	exit(CDLL("build/libnibble.so").nib_compiler_version(byref(c_int())))'
TORCH_NVRTC = $$(find $(abspath $(VENV))/ -name 'libnvrtc.so.1[23]' -print -quit)
WITH_NVRTC = $(HAS_NVRTC) || export NIBBLE_NVRTC="$${NIBBLE_NVRTC:-$(TORCH_NVRTC)}";

.PHONY: all run test lint format install clean
.NOTPARALLEL:

all:
	@scripts/install-packages gcc libc6-dev cmake libxxhash-dev libjansson-dev libcmocka-dev
	cmake -S . -B build $(CMAKE_FLAGS)
	MAKEFLAGS=--no-print-directory cmake --build build --parallel $(JOBS)

run: all
	build/nibble selftest --demo

test: all $(PYTHON)
	@$(WITH_NVRTC) ctest --test-dir build --output-on-failure --no-tests=error --parallel $(JOBS)
	@$(WITH_NVRTC) $(PYTHON) -m pytest -q --numprocesses $(JOBS) --maxprocesses 8

lint: all $(PYTHON)
	@scripts/install-packages clang-format clang-tidy
	@clang-format --dry-run --Werror $(C_FILES)
	@printf '%s\n' $(filter %.c,$(C_FILES)) | xargs -n 1 -P $(JOBS) clang-tidy -p build --quiet
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy python

format: $(PYTHON)
	@scripts/install-packages clang-format
	@clang-format -i $(C_FILES)
	$(PYTHON) -m ruff format

install: all
	cmake --install build --prefix $(PREFIX)

clean:
	rm -rf build

# The interpreter is a link to the system's, so a stamp of its own dates the installation.
.venv/bin/python: .venv/installed ;
.venv/installed: tests/requirements.txt
	@scripts/install-packages python3-venv
	python3 -m venv .venv
	.venv/bin/python -m pip install --quiet --no-compile --requirement $<
	touch $@
