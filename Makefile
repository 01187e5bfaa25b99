PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-quick lint docs serve-docs install-check gpu-check

demo: $(VENV)/.core  ## Train PPO on CartPole, then play 20 fresh episodes.
	rm -rf runs/demo
	$(BIN)/lightning-rl fit --config configs/ppo/cartpole.yaml --trainer.default_root_dir runs/demo
	$(BIN)/lightning-rl evaluate runs/demo/checkpoints/last.ckpt

test: $(VENV)/.dev
	$(BIN)/pytest -q --numprocesses 2 --dist worksteal

test-quick: $(VENV)/.dev  ## Leave out the tests that are marked slow. This takes about two minutes.
	$(BIN)/pytest -q --numprocesses 2 --dist worksteal -m "not slow"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev  ## Build the manual into site/. A broken link or anchor fails it.
	$(BIN)/mkdocs build --strict

serve-docs: $(VENV)/.dev  ## Show the manual on localhost.
	$(BIN)/mkdocs serve

install-check: $(VENV)/.dev  ## Train from a built wheel and from a git URL, outside the checkout.
	bash .ci/install-check $(BIN)/python

gpu-check:  ## Run the GPU tests and timings with the Python at hand. It needs pytest, hypothesis and pettingzoo too.
	$(PYTHON) -m benchmarks.speed.gpu

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[dev]"
	touch $@ $(VENV)/.core
