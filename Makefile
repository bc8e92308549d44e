# `make demo` and `make test` set up a virtual environment first. They need Python 3.10 or later.
PYTHON ?= python3
VENV ?= .venv

# The extra for this machine's GPU. With no GPU, cuda13 still brings the compiler.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -Eom1 '^[0-9]+')
EXTRA ?= $(shell if [ -n "$(DRIVER)" ]; then [ $(or $(DRIVER),0) -ge 580 ] && echo cuda13 || echo cuda12; \
	elif [ -e /dev/kfd ]; then echo rocm; else echo cuda13; fi)
INSTALLED := $(VENV)/installed-$(EXTRA)
# These tests need the GPU to themselves.
SIZES := $(VENV)/bin/pytest -m gpu tests/stress/test_sizes.py

.PHONY: demo test sizes asan lint notebooks install

demo: $(INSTALLED)
	$(VENV)/bin/rtc-attn demo

test: $(INSTALLED)
	$(VENV)/bin/pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)
	$(if $(ARGS),,$(SIZES))

sizes: $(INSTALLED)
	$(SIZES) $(ARGS)

# The emulated kernels under AddressSanitizer. A finding ends its worker, so its report must not be captured.
asan: $(INSTALLED)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0 \
	$(VENV)/bin/pytest -n auto --maxprocesses 8 --dist worksteal --capture=sys -k "emulated or test_sanitizer" $(ARGS)

lint: $(INSTALLED)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# Executes them in place, or with ARGS=FOLDER into that folder.
notebooks: $(INSTALLED)
	$(VENV)/bin/python notebooks/run.py $(ARGS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check -e ".[$(EXTRA),test,lint,notebooks]"
	touch $@
