# Each target creates .venv if it needs to. ARGS goes to the command: make serve ARGS='--port 8080'
PYTHON ?= python3
WORKLOAD ?= build/example.jsonl

BIN := .venv/bin
INSTALLED := .venv/installed
KERNELS := CMakeLists.txt $(wildcard gpu_worker/engine/backends/csrc/*)

.PHONY: serve test lint bench chaos soak
.DELETE_ON_ERROR:

serve: $(INSTALLED)
	@exec $(BIN)/headrace serve $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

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
	$(BIN)/python -m benchmarks.service $(WORKLOAD) $(ARGS)
	$(BIN)/python -m benchmarks.engine $(WORKLOAD)

build/example.jsonl: benchmarks/workload.py | $(INSTALLED)
	mkdir -p build
	$(BIN)/python -m benchmarks.workload > $@

$(INSTALLED): pyproject.toml constraints.txt $(KERNELS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
