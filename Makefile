# Each target creates .venv if it needs to. ARGS goes to the command: make serve ARGS='--port 8080'
PYTHON ?= python3
WORKLOAD ?= build/example.jsonl

BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
KERNELS := CMakeLists.txt $(wildcard gpu_worker/engine/backends/csrc/*)

.PHONY: serve test test-all sanitize lint bench chaos soak
.DELETE_ON_ERROR:

serve: $(INSTALLED)
	@exec $(BIN)/headrace serve $(ARGS)

test: $(INSTALLED)
	$(PYTEST) -m 'not long' $(ARGS)

test-all: $(INSTALLED)
	$(PYTEST) $(ARGS)

# libstdc++ too, or the sanitizer cannot follow an exception. Python never frees all that it holds.
sanitize: $(INSTALLED) build/sanitized
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest -p tests.support.sanitized --capture sys \
	  tests/gpu_worker/engine/cpu $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: $(INSTALLED)
	$(BIN)/python -m tests.chaos $(ARGS)

soak: $(INSTALLED)
	$(BIN)/python -m tests.chaos.soak $(ARGS)

bench: $(INSTALLED) $(WORKLOAD)
	$(BIN)/python -m benchmarks.backlog $(WORKLOAD) $(ARGS)

build/example.jsonl: benchmarks/workload.py | $(INSTALLED)
	mkdir -p build
	$(BIN)/python -m benchmarks.workload > $@

build/sanitized: $(KERNELS) | $(INSTALLED)
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ --config-settings cmake.define.SANITIZE=ON .

$(INSTALLED): pyproject.toml constraints.txt $(KERNELS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
