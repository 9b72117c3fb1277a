PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
PROTOC = $(BIN)/python -m grpc_tools.protoc -Iproto proto/warmroute_proto/v1/*.proto

.PHONY: help setup demo test test-tools test-gpu lint protos bench

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{ printf "make %-12s %s\n", $$1, $$2 }'

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) scripts/setup_env.py $(VENV)
	@touch $@

setup: $(READY) ## Create the environment

demo: $(READY) ## Watch a real model answer faster from its cache
	@$(BIN)/warmroute demo

test: $(READY) ## Run the tests that need only Python
	$(BIN)/python -m pytest --ignore tests/tools

test-tools: $(READY) ## Run the tests that need grpcurl, strace and git; a skip is a failure
	$(BIN)/python -m pytest tests/tools --fail-on-skip

test-gpu: $(READY) ## Run the engine's correctness tests on a GPU, without Redis or Ray
	$(BIN)/python -m pytest tests/workers/engine --device cuda --fail-on-skip

lint: $(READY) ## Check style, types, import contracts and the generated stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@out=$$(mktemp -d) && trap 'rm -rf "$$out"' EXIT && \
	$(PROTOC) --python_out=$$out --pyi_out=$$out --grpc_python_out=$$out && \
	diff -r -x '*.proto' -x '__*' $$out/warmroute_proto/v1 proto/warmroute_proto/v1 && \
	echo "The stubs match the protos." || { echo "The stubs are stale: run make protos."; exit 1; }

protos: $(READY) ## Generate the gRPC stubs
	$(PROTOC) --python_out=proto --pyi_out=proto --grpc_python_out=proto

bench: $(READY) ## Measure routing and the engine against their targets
	$(BIN)/python benchmarks/routing.py
	$(BIN)/python benchmarks/engine.py
