# Each target first makes the virtual environment and installs what it needs there.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONDA := $(shell command -v micromamba || command -v mamba || command -v conda)

# $(call device,KINDS) prints the index of a working OpenCL device of one of those kinds.
# It fails if there is none, or if one of them is broken.
device = $(BIN)/hetmm probe --json 2>/dev/null | $(BIN)/python -c 'import json, sys; \
    found = [d for d in json.load(sys.stdin)["devices"] if d["kind"] in sys.argv]; \
    assert all(d["usable"] for d in found); print(found[0]["index"])' $(1) 2>/dev/null

.PHONY: demo test lint cpu-device conda-pocl
.NOTPARALLEL:

# Multiply and solve beside NumPy on whatever is here. With no GPU, show the OpenCL path on the CPU too.
demo: $(VENV)/extra-pocl
	@$(call device,gpu accelerator) >/dev/null || $(MAKE) --silent cpu-device 2>/dev/null || true
	-$(BIN)/hetmm probe
	$(BIN)/hetmm bench
	$(BIN)/hetmm bench --operation solve 1024 4096
	@if ! $(call device,gpu accelerator) >/dev/null; then \
	    $(MAKE) --no-print-directory cpu-device && index=$$($(call device,cpu)) && \
	    printf '\nWith no GPU, that was BLAS. The OpenCL path, on the CPU:\n' && \
	    echo $(BIN)/hetmm bench --devices $$index --no-cpu && \
	    $(BIN)/hetmm bench --devices $$index --no-cpu && \
	    echo $(BIN)/hetmm bench --operation solve 1024 --devices $$index --no-cpu && \
	    $(BIN)/hetmm bench --operation solve 1024 --devices $$index --no-cpu; \
	fi

# The tests start many processes. Under PYTHONDONTWRITEBYTECODE, each would compile hetmm again.
test: $(VENV)/extra-dev cpu-device
	$(BIN)/python -m compileall -q hetmm
	$(BIN)/python -m pytest -n 2 --dist worksteal -m 'not slow' $(PYTEST_FLAGS)

lint: $(VENV)/extra-dev
	$(BIN)/ruff check .
	$(BIN)/mypy

# Make sure of an OpenCL device on the CPU: the PoCL wheel, or else the system's PoCL, or else
# conda-forge's. The wheel cannot compile for every processor. It is then removed, so that it does not
# stand before the others. If they are no better, the next run installs it again.
cpu-device: $(VENV)/extra-pocl
	@$(call device,cpu) >/dev/null || { \
	    $(BIN)/python -m pip uninstall --quiet --yes pocl-binary-distribution; \
	    $(call device,cpu) >/dev/null; \
	} || { \
	    [ -n "$(CONDA)" ] && $(MAKE) --silent conda-pocl && $(call device,cpu) >/dev/null; \
	} || { \
	    rm -f $(VENV)/extra-pocl; \
	    echo "The PoCL wheel does not run on this machine. Install the system's PoCL and try again:"; \
	    echo "    sudo apt-get install pocl-opencl-icd    (the package is 'pocl' on Fedora and Arch)"; \
	    exit 1; \
	} >&2

# It goes inside the virtual environment, and is listed where pyopencl's wheel looks for drivers.
conda-pocl:
	echo "The PoCL wheel does not run on this machine, so conda-forge's goes into $(VENV)."
	rm -rf $(VENV)/pocl
	$(CONDA) create --quiet --yes --prefix $(abspath $(VENV))/pocl \
	    --override-channels --channel conda-forge pocl-cpu
	cp $(VENV)/pocl/etc/OpenCL/vendors/pocl.icd \
	    $$(echo $(VENV)/lib/python*/site-packages/pyopencl/.libs)/conda-pocl.icd

$(VENV)/extra-%: setup.cfg pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("hetmm needs Python 3.10+")'
	$(PYTHON) -m venv $(VENV)
