PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
SITE := import sysconfig; print(sysconfig.get_path("purelib"))
PROTOC = $(BIN)/python -m grpc_tools.protoc -Iproto proto/warmroute_proto/v1/*.proto
# Two files at a time, each on one thread. Most slow tests wait for one process to start.
PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder
# The tests start hundreds of processes, and each would compile our modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help setup demo test test-kernel test-tools test-faults test-fuzz test-installs test-gpu test-vllm test-llama test-agents lint protos bench

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{ printf "make %-14s %s\n", $$1, $$2 }'

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) scripts/setup_env.py $(VENV)
	@touch $@

setup: $(READY) ## Create the environment

demo: $(READY) ## Watch a real model answer faster from its cache
	@$(BIN)/warmroute demo

test: $(READY) ## Run the tests that need only Python
	$(BIN)/python -m pytest $(PARALLEL) --ignore tests/tools

# The clients that the tests drive get environments of their own, so that their pins do not become ours.
# lm_eval's `hf` back end borrows our torch and transformers.
.tools/aiperf/.installed .tools/lm_eval/.installed: .tools/%/.installed: tests/tools/%.txt | $(READY)
	$(BIN)/python -m venv --clear $(@D)
	$(if $(filter lm_eval,$*),$(BIN)/python -c '$(SITE)' > "$$($(@D)/bin/python -c '$(SITE)')/borrowed.pth")
	$(@D)/bin/python -m pip --disable-pip-version-check install --quiet --requirement $<
	@touch $@

# Triton takes 1 GB, and only the kernels' tests see it. Torch's GPU builds bring their own.
# Of trl, the tests and benchmarks only read the published chat templates that it holds.
.tools/triton/.installed .tools/trl/.installed: .tools/%/.installed: tests/tools/%.txt | $(READY)
	rm -rf $(@D)
	$(BIN)/python -m pip --disable-pip-version-check install --quiet --no-deps --target $(@D) --requirement $<
	@touch $@

test-kernel: $(READY) .tools/triton/.installed ## Interpret and compile the GPU's kernels, without a GPU
	PYTHONPATH="$(CURDIR)/.tools/triton$${PYTHONPATH:+:$$PYTHONPATH}" TRITON_INTERPRET=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal tests/tools/kernel --fail-on-skip

test-tools: test-kernel .tools/trl/.installed .tools/aiperf/.installed .tools/lm_eval/.installed ## Run the tests that need outside programs; a skip is a failure
	PATH="$$PATH:$(CURDIR)/.tools/aiperf/bin:$(CURDIR)/.tools/lm_eval/bin" $(BIN)/python -m pytest $(PARALLEL) tests/tools --ignore tests/tools/kernel --fail-on-skip

SEED ?= 0
test-faults: $(READY) ## Keep 110,000 requests right through 350 faults; SEED=N picks other ones
	$(BIN)/python -m pytest tests/faults -k no_request_fails -s --faults 50 --fault-requests 10000 --fault-seed $(SEED)
	$(BIN)/python -m pytest tests/faults -k no_chat_fails -s --faults 300 --fault-requests 100000 --fault-seed $(SEED)

FUZZ_SECONDS ?= 600
test-fuzz: $(READY) ## Fuzz each of our own parsers against a library for ten minutes; SEED=N picks other input
	$(BIN)/python -m pytest tests/fuzzing -s --timeout 0 --fuzz-seconds $(FUZZ_SECONDS) --fuzz-seed $(SEED)

test-installs: $(READY) ## Install the chart on a Kubernetes API server, and each image's packages from scratch
	$(BIN)/python -m pytest tests/installs -rs

test-gpu: $(READY) ## Test and measure the engine on a GPU, without Redis or Ray
	$(BIN)/python scripts/gpu_check.py

test-vllm: $(READY) ## Drive two real vLLM servers; VLLM=PATH names their program
	VLLM="$(VLLM)" $(BIN)/python -m pytest tests/real_vllm

test-llama: $(READY) ## Drive real llama.cpp servers; LLAMA_SERVER=PATH names their program
	LLAMA_SERVER="$(LLAMA_SERVER)" $(BIN)/python -m pytest tests/real_llama

# The agents run where nothing but loopback exists, so the tokenizer is downloaded first.
test-agents: $(READY) .tools/trl/.installed ## Drive real Codex and Claude Code on real vLLM; CODEX, CLAUDE and VLLM name the programs
	$(BIN)/python -c 'from tests.real_agents.scripted_model import load_tokenizer; load_tokenizer()'
	CODEX="$(CODEX)" CLAUDE="$(CLAUDE)" VLLM="$(VLLM)" HF_HUB_OFFLINE=1 unshare --net --map-root-user \
	  sh -c 'ip link set lo up && $(BIN)/python -m pytest tests/real_agents --fail-on-skip'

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

# The routers that the benchmarks run beside ours.
.tools/peers/.installed: benchmarks/peers.txt | $(READY)
	$(BIN)/python -m venv --clear $(@D)
	$(@D)/bin/python -m pip --disable-pip-version-check install --quiet --requirement $<
	@touch $@

BENCHMARKS ?= routing router fleet index bridge limits largest sickness outage billing tenants engine step_inputs hybrids drafting tiers
bench: $(READY) .tools/peers/.installed .tools/trl/.installed .tools/triton/.installed ## Measure against the targets; BENCHMARKS=NAMES picks some
	@export PATH="$$PATH:$(CURDIR)/.tools/peers/bin"; failed=; \
	for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python benchmarks/$$name.py || failed="$$failed $$name"; done; \
	test -z "$$failed" || { echo "These failed or missed a target:$$failed"; exit 1; }
