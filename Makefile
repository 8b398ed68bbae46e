# Targets build .venv when they need it. To use packages that you have installed: make test PYTHON=python
PYTHON ?= .venv/bin/python
SETUP := $(if $(filter .venv/bin/python,$(PYTHON)),.venv/ready)
# These two never install anything: they use .venv if it is there, and otherwise the python3 on your PATH.
INSTALLED := $(if $(SETUP),$(if $(wildcard .venv/ready),$(PYTHON),python3),$(PYTHON))

.PHONY: setup demo example test test-slow test-vllm gpu-check lint

setup: $(SETUP)

demo: $(SETUP)
	rm -rf runs/demo
	$(PYTHON) sls.py --preset demo
	$(PYTHON) -m experiments.plot runs/demo

example: $(SETUP)
	rm -rf runs/example
	$(PYTHON) -m examples.lineup runs/lineup
	$(PYTHON) sls.py --model HuggingFaceTB/SmolLM2-135M-Instruct --reward examples/lineup.py --out runs/example \
		--data runs/lineup/train.jsonl --bench runs/lineup/test.jsonl \
		--batch_size 8 --max_new_tokens 16 --lr 1e-4 --lr_decay linear --steps 60 --eval_every 10
	$(PYTHON) -m experiments.plot runs/example

test: $(SETUP)
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto --maxprocesses 8 -m "not slow and not vllm"

test-slow: $(SETUP)
	$(PYTHON) -m pytest -q -m slow

test-vllm:
	$(INSTALLED) -m pytest -q -m vllm tests/test_vllm.py

gpu-check:
	$(INSTALLED) -m torch.distributed.run --standalone --nproc_per_node=gpu -m experiments.bench.gpu_check

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

# Without an NVIDIA GPU, vLLM is left out, and torch is the version that the tests run on.
.venv/ready: requirements.txt requirements-dev.txt
	python3 -m venv .venv
	if nvidia-smi >/dev/null 2>&1; then cat requirements.txt; else grep -v '^vllm' requirements.txt; echo 'torch==2.13.0'; fi > .venv/requirements.txt
	.venv/bin/python -m pip install -q -r .venv/requirements.txt -r requirements-dev.txt
	touch $@
