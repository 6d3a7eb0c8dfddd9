# Each target builds the environment in .conda/ first. To use another one: make test PYTHON=python
ENV := $(CURDIR)/.conda
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))) $(MAMBA_EXE) $(CONDA_EXE))

ifeq ($(origin PYTHON),command line)
READY :=
PEERS :=
else
PYTHON := "$(ENV)/bin/python"
READY := .conda/.ready
PEERS := .conda/.peers
export PATH := $(ENV)/bin:$(PATH)
endif

.PHONY: env demo test test-slow test-thorough lint bench clean

env: $(READY)

.conda/.ready: conda-env.yml pyproject.toml
	@test -n "$(CONDA)" || { \
	  echo "This needs micromamba, mamba or conda, to install Spot from conda-forge."; \
	  echo "The smallest is micromamba: https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"; \
	  exit 1; }
	rm -rf .conda
	"$(CONDA)" env create --yes --quiet --prefix "$(ENV)" --file conda-env.yml
	touch $@

.conda/.peers: .conda/.ready
	$(PYTHON) -m pip install --quiet --editable ".[bench]"
	touch $@

demo: $(READY)
	$(PYTHON) -m examples.room_heating

# The workers fill the cores, so splitting one compilation over threads only adds work.
ONE_THREAD := OPENBLAS_NUM_THREADS=1 XLA_FLAGS=--xla_cpu_parallel_codegen_split_count=1
PYTEST := $(ONE_THREAD) $(PYTHON) -m pytest -q -n logical --maxprocesses 8 --dist loadfile

test: $(READY)
	$(PYTEST) -m "not slow"

test-slow: $(READY)
	$(PYTEST) -m "slow and not thorough"

test-thorough: $(READY)
	$(PYTEST) -m "slow and thorough"

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

bench: $(PEERS)
	$(PYTHON) -m benchmarks.harness $(ROWS)

clean:
	rm -rf .conda out dist
