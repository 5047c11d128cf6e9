PYTHON ?= python3
# The extra for this machine's accelerator: cuda (driver 580 or later), cuda12 or tpu.
JAX ?= cpu
ATTENTION ?= auto
# What `make estimate` compiles for, and which datasets: by default, all.
DEVICES ?= h200
DATASETS ?=
BIN := .venv/bin
# Without a .venv, a benchmark needs no network where $(PYTHON) can already import what it takes.
can_import = $(if $(wildcard $(BIN)/python),,$(shell $(PYTHON) -c 'import $(1)' 2>/dev/null && echo yes))
python_for = $(if $(call can_import,$(1)),$(PYTHON),$(MAKE) --no-print-directory $(2) && $(BIN)/python)
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# OUT names a benchmark's JSON file, or an existing folder for it.
json_file = $(if $(wildcard $(or $(OUT),.)/.),$(or $(OUT),.)/$(1).json,$(OUT))

.PHONY: demo test test-long test-page lint bench bench-commands estimate check-accelerator

demo: .venv/runtime-$(JAX)
	$(BIN)/python launch.py train --config=demo --config.prompt.kind=none --workdir=runs/no_prompts
	$(BIN)/python launch.py train --config=demo --workdir=runs/demo
	@$(BIN)/python examples/compare_runs.py "no prompts=runs/no_prompts" "prompts=runs/demo"

test: lint
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# The longest whole runs, such as those on several hosts and those that are killed. CI runs them too.
test-long: .venv/dev
	$(BIN)/pytest -n 2 --dist loadfile -m long

# The server's page, in a real browser. It needs chromium on the PATH.
test-page: .venv/dev
	$(BIN)/pytest -m slow tests/serving/test_page.py tests/serving/test_page_handling.py

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

bench:
	$(call python_for,benchmarks.ours; import torch,.venv/bench) -m benchmarks.step \
		--out "$(call json_file,bench)" --attention $(ATTENTION)

# Everything that users call, beside the peers. OPTIONS chooses a part: see OPTIONS=--help.
bench-commands: .venv/dev .venv/bench
	$(BIN)/python -m benchmarks.commands --out "$(call json_file,bench-commands)" $(OPTIONS)

estimate: .venv/gpu-compiler-installed
	PYTHONPATH=.venv/gpu-compiler $(BIN)/python -m benchmarks.estimate \
		--out "$(or $(OUT),build/estimate)" --devices "$(DEVICES)" --datasets "$(DATASETS)"

check-accelerator:
	$(call python_for,benchmarks.accelerator_check,.venv/runtime-$(JAX)) -m benchmarks.accelerator_check \
		--out "$(call json_file,check-accelerator)" --attention $(ATTENTION)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 14) else "Python 3.11, 3.12 or 3.13 is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

# Each of these empty files records that a set of packages is installed.
.venv/runtime-$(JAX): requirements.txt | $(BIN)/python
	$(INSTALL) -r requirements.txt "jax[$(JAX:cuda=cuda13)]"
	touch $@

.venv/dev: requirements-dev.txt .venv/runtime-$(JAX)
	$(INSTALL) -c requirements.txt -r requirements-dev.txt
	$(INSTALL) --no-deps jax2onnx==0.20.0
	touch $@

.venv/bench: .venv/runtime-$(JAX)
	$(INSTALL) torch==2.13.0
	touch $@

# XLA's GPU compiler, 3.8 GB. It lies apart, so that JAX finds it only when `make estimate` runs.
.venv/gpu-compiler-installed: .venv/runtime-$(JAX)
	rm -rf .venv/gpu-compiler
	$(INSTALL) --target .venv/gpu-compiler "jax-cuda13-plugin[with-cuda]==$$($(BIN)/python -c \
		'import importlib.metadata; print(importlib.metadata.version("jaxlib"))')"
	touch $@
