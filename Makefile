PYTHON ?= $(shell command -v python3.11 || command -v python3)
REGISTRY ?= localhost
# The images are for the cluster's nodes, whatever this machine is.
PLATFORM ?= linux/amd64
TAG ?= $(shell cut -d'"' -f2 api/lorakeet/version.py)
CLUSTER := hack/cluster/cluster
BIN := .venv/bin
INSTALLED := .venv/installed
# cuda.txt is not among these, as it only constrains the CUDA build of torch.
REQUIREMENTS := $(addprefix requirements/,dev.txt operator.txt trainer.txt)
SERVING := .tools/serving
NULLGPU := hack/nullgpu/nullgpu
REAL_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -c -m 1 ^GPU)
# For machines with no network, which have the libraries already.
ANYWHERE := PYTHONPATH=api:trainer:cli $(firstword $(wildcard $(BIN)/python) $(PYTHON))
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: help install run test test-slow test-long test-gpu test-models test-serving test-install test-upgrade e2e demo down lint generate pin images push
.PHONY: bench bench-gpu bench-memory bench-merge bench-data bench-controller bench-plan bench-scoring

help:  ## List these commands
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' Makefile | expand -t 18

install: $(INSTALLED)  ## Make .venv, with CPU torch unless there is a GPU

$(INSTALLED): pyproject.toml $(wildcard requirements/*.txt) hack/install-torch
	$(PYTHON) -m venv .venv
	PIP_CONSTRAINT=requirements/trainer.txt hack/install-torch .venv
	$(BIN)/python -m pip install --quiet $(addprefix -r ,$(REQUIREMENTS)) --editable .
	touch $@

run: install  ## Train the quickstart on this machine
	$(BIN)/lorakeet run examples/quickstart.yaml

test: install  ## Unit and trainer tests, and the operator against a real API server
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest --numprocesses 3 --dist loadgroup $(ARGS)

test-slow: install  ## The tests that start many processes or a compiler, or wait for time-outs
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest --numprocesses 3 --dist loadgroup -m 'slow and not long' $(ARGS)

test-long: install  ## The cases that the other suites leave out for time, on the CPU and on the null GPU
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m 'long and not gpu' $(ARGS)
	LORAKEET_REQUIRE_GPU=1 $(NULLGPU) values -m pytest --numprocesses 2 --dist worksteal -m long tests/gpu $(ARGS)

test-gpu: export LORAKEET_REQUIRE_GPU := 1
test-gpu:  ## The CUDA path: on a real card, where it needs no network or .venv, or else on the null GPU
ifeq ($(REAL_GPU),1)
	@echo "Testing on a real GPU."
	$(ANYWHERE) -m pytest -m '' tests/gpu $(ARGS)
else
	@echo "This machine has no GPU, so testing on the null GPU."
	$(NULLGPU) values -m pytest --numprocesses 3 --dist worksteal tests/gpu $(ARGS)
test-gpu: install
endif

test-models: install  ## Every architecture of transformers at a tiny size; rewrites the table of docs/models.md
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m tests.models.sweep $(ARGS)

test-serving: install $(SERVING)/installed  ## The model card's command in vLLM's own code, and examples/serving
	CUDA_VISIBLE_DEVICES= PYTHONPATH=$(SERVING) VLLM_CACHE_ROOT=$(SERVING)/cache $(BIN)/python -m pytest tests/serving $(ARGS)

$(SERVING)/installed: requirements/peers/serving.txt | $(INSTALLED)
	rm -rf $(SERVING)
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $(SERVING) --requirement $<
	touch $@

test-install: install  ## Run the quickstart from a wheel and from a git install
	$(BIN)/python -m pytest -m install tests/install $(ARGS)

e2e: install  ## Build the images and run real jobs in a real cluster
	$(BIN)/python -m hack.demo fetch
	trap '$(CLUSTER) down' EXIT; $(CLUSTER) up && $(CLUSTER) exec $(BIN)/python -m pytest -m e2e tests/e2e $(ARGS)

test-upgrade: install  ## Upgrade from the first release and go back, with a job in mid-run
	trap '$(CLUSTER) down' EXIT; $(CLUSTER) up && chart=$$($(CLUSTER) released) && \
		LORAKEET_RELEASED_CHART=$$chart $(CLUSTER) exec $(BIN)/python -m pytest -m e2e tests/e2e/test_upgrade.py $(ARGS)

demo: install  ## Run the quickstart in a cluster, and leave it up
	$(BIN)/python -m hack.demo fetch
	$(CLUSTER) up
	$(CLUSTER) exec $(BIN)/python -m hack.demo run

down:  ## Remove that cluster
	$(CLUSTER) down

bench:  ## Training speed against transformers.Trainer and TRL; uses .venv only if there is one
	$(ANYWHERE) -m benchmarks.speed $(ARGS)

bench-gpu:  ## A GPU step beside TRL, Liger and Unsloth: measured on a real card, or else modelled on the null GPU
ifeq ($(REAL_GPU),1)
	$(ANYWHERE) -m benchmarks.gpu $(ARGS)
else
	$(BIN)/python -m benchmarks.gpu $(ARGS)
bench-gpu: install
endif

bench-memory:  ## The memory estimate against a CPU's peaks
bench-merge:  ## The time and memory of a merge, a GGUF file and a push
bench-data:  ## The check's speed and memory as the data grows
bench-controller:  ## The operator with many jobs
bench-scoring:  ## Answering against transformers' own generation
bench-memory bench-merge bench-data bench-controller bench-scoring:
	$(ANYWHERE) -m benchmarks.$(@:bench-%=%) $(ARGS)

bench-plan: install  ## The memory plan against the null GPU's peaks, at real model sizes
	$(BIN)/python -m benchmarks.plan $(ARGS)

lint: install  ## Style, types, import rules, generated files, chart, scripts and workflows
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m hack.generate --check
	$$($(BIN)/python -m hack.tools test)/helm lint --strict --kube-version 1.34.0 charts/lorakeet
	export PATH=$$($(BIN)/python -m hack.tools lint):$$PATH && actionlint && \
		shellcheck .ci/run hack/install-torch $(NULLGPU) $(CLUSTER) hack/cluster/*.sh

generate: install  ## Rewrite the CRD, the JSON schema and the field reference from the API models
	$(BIN)/python -m hack.generate

pin: install  ## Rewrite requirements/ from what .venv and the null GPU hold
	$(NULLGPU) shapes -m hack.pin

images:  ## Build the three images with Docker, for REGISTRY and PLATFORM
	docker build --platform $(PLATFORM) -f Dockerfile.operator -t $(REGISTRY)/lorakeet-operator:$(TAG) .
	docker build --platform $(PLATFORM) -f Dockerfile.trainer -t $(REGISTRY)/lorakeet-trainer:$(TAG)-cpu --build-arg FLAVOR=cpu .
	docker build --platform $(PLATFORM) -f Dockerfile.trainer -t $(REGISTRY)/lorakeet-trainer:$(TAG) .

push: images  ## Build them and push them
	for image in operator:$(TAG) trainer:$(TAG)-cpu trainer:$(TAG); do docker push $(REGISTRY)/lorakeet-$$image || exit; done
