# Each target creates .venv if it needs to. ARGS goes to the command: make serve ARGS='--port 8080'
PYTHON ?= python3
WORKLOAD ?= build/example.jsonl

BIN := .venv/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt --editable
# OMP_WAIT_POLICY stops idle OpenMP threads from spinning on a core that another check needs.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest
# Many tests wait for a server, so three test processes keep two cores busy.
PARALLEL := --numprocesses 3 --dist worksteal
KERNELS := CMakeLists.txt $(wildcard gpu_worker/engine/backends/csrc/*)

# These files record what .venv holds: what serving needs, and the development tools besides.
SERVING := .venv/serving
DEV := .venv/dev

.PHONY: serve dev test test-all sanitize lint bench chaos soak
.DELETE_ON_ERROR:

serve: $(SERVING)
	@exec $(BIN)/headrace serve $(ARGS)

dev: $(DEV)

test: $(DEV)
	$(PYTEST) $(PARALLEL) -m 'not long' $(ARGS)

test-all: $(DEV) build/trl build/clients build/quantized
	$(PYTEST) $(PARALLEL) $(ARGS)

# The sanitizer needs libstdc++ preloaded to follow an exception. Leak checks are off because
# Python never frees all that it holds.
sanitize: $(DEV) build/sanitized
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 $(PYTEST) -p tests.support.sanitized --capture sys \
	  tests/gpu_worker/engine/cpu tests/gpu_worker/engine/test_quantized_kernels.py \
	  tests/gpu_worker/engine/test_kv_cache.py -k 'not triton' $(ARGS)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: $(DEV)
	$(BIN)/python -m tests.chaos $(ARGS)

soak: $(DEV)
	$(BIN)/python -m tests.chaos.soak $(ARGS)

bench: $(DEV) $(WORKLOAD)
	$(BIN)/python -m benchmarks.backlog $(WORKLOAD) $(ARGS)

build/example.jsonl: benchmarks/workload.py | $(DEV)
	mkdir -p build
	$(BIN)/python -m benchmarks.workload > $@

# This build needs none of the dependencies, so `make --jobs 2` compiles it while they install.
build/sanitized: $(KERNELS) | $(BIN)/pip
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ --config-settings cmake.define.SANITIZE=ON .

# The long tests read the chat templates that trl ships, and import none of its code.
build/trl: | $(DEV)
	$(BIN)/pip install --quiet --no-deps --target $@ trl

# These clients bound the version of openai, so they get an environment of their own.
build/clients:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet instructor openai-agents 'pydantic-ai-slim[openai]' || (rm -r $@; false)

# The makers of quantised checkpoints pin their dependencies, so they too get an environment. Only
# the older llmcompressor can still write the scattered groups that published checkpoints have.
MAKERS := build/makers/bin
build/quantized:
	$(PYTHON) -m venv build/makers
	$(MAKERS)/pip install --quiet torch==2.13.0 transformers==5.14.1 llmcompressor==0.13.0
	$(MAKERS)/python tests/support/make_quantized.py $@.partial ct-w4a16-actorder
	$(MAKERS)/pip install --quiet torch==2.13.0 transformers==5.21.0 llmcompressor==0.15.0 \
	  compressed-tensors==0.20.1 gptqmodel==7.6.0 auto-round==0.16.1
	$(MAKERS)/python tests/support/make_quantized.py $@.partial
	mv $@.partial $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(SERVING): pyproject.toml constraints.txt $(KERNELS) | $(BIN)/pip
	$(INSTALL) .
	touch $@

$(DEV): pyproject.toml constraints.txt $(KERNELS) | $(BIN)/pip
	$(INSTALL) '.[dev]'
	touch $@ $(SERVING)
