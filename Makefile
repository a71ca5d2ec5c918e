PYTHON ?= python3
# The folder of the tools, ending in a slash. Name another to use an environment of your own.
BIN ?= .venv/bin/
DEV = $(filter .venv/%,$(BIN).dev)
INSTALL = .venv/bin/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
PYTEST = $(BIN)python -m pytest -n 2 --dist loadfile
# These fork, which is not safe in a process where JAX or the compiler has started threads.
FORKING = tests/distributed tests/training/test_kills.py

.PHONY: test lint gpu-test bench demo

test: lint
	$(PYTEST) $(FORKING) $(ARGS)
	$(PYTEST) $(addprefix --ignore=,$(FORKING)) $(ARGS)

lint: $(DEV)
	$(BIN)ruff check
	$(BIN)ruff format --check
	$(BIN)mypy
	$(BIN)lint-imports

# Only the files with such tests are imported: a GPU machine may lack what the others need.
gpu-test: $(DEV)
	$(BIN)python -c "import sys, torch; torch.cuda.is_available() or sys.exit('No CUDA device.')"
	$(BIN)python -m pytest -m gpu $$(grep -rlw --include='test_*.py' mark.gpu tests) $(ARGS)

bench: $(DEV)
	$(BIN)python -m benchmarks.speed $(ARGS)

demo: RUN := runs/demo-$(shell date +%Y%m%d-%H%M%S)
demo: $(filter .venv/%,$(BIN).core)
	$(BIN)truetune train HuggingFaceTB/SmolLM2-135M-Instruct examples/comments.jsonl \
		--config examples/comments.yaml --out $(RUN)
	$(BIN)python examples/before_and_after.py $(RUN)/model examples/comments_unseen.jsonl

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/bin/.core: pyproject.toml constraints.txt | .venv/bin/python
	$(INSTALL) -e .
	touch $@

.venv/bin/.dev: pyproject.toml constraints.txt | .venv/bin/python
	$(INSTALL) -e '.[dev]'
	$(INSTALL) --no-deps keras-hub  # its own list would bring in TensorFlow
	touch $@ .venv/bin/.core
