PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
# Where torch comes from. On a machine with no GPU, https://download.pytorch.org/whl/cpu saves gigabytes.
TORCH_INDEX ?=
DATA ?= ../shared/data
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
OLDEST := $(VENV)/oldest
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: setup demo test test-slow test-gpu test-oldest keywords lint docs

setup: $(INSTALLED)

$(INSTALLED): setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX))
	$(INSTALL) --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/flagprompt train --train examples/tickets/train.csv --out runs/demo --overwrite
	$(BIN)/flagprompt evaluate --run runs/demo --data examples/tickets/test.csv

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: setup
	$(BIN)/pytest -m slow

# DATA is the folder of the benchmarks' files. The tests would pass by skipping, so a missing GPU fails first.
test-gpu: setup
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('error: torch finds no CUDA GPU')"
	$(BIN)/pytest $(wildcard tests/*/test_cuda*.py)
	$(BIN)/python -m benchmarks gpu --data $(DATA)

# The oldest supported transformers goes in a folder of its own, in front of the environment's.
# It brings an older hub client, which lacks the newer one's pytest plugin.
test-oldest: setup
	$(BIN)/python -m pip install --quiet --upgrade --no-warn-conflicts --target $(OLDEST) transformers==5.17.0
	PYTHONPATH=$(abspath $(OLDEST)) $(BIN)/pytest -p no:huggingface_hub --numprocesses 2 --dist loadfile

keywords: setup
	$(BIN)/python tools/write_keywords.py

lint: setup
	$(BIN)/python tools/write_keywords.py --check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/check_circles.py

docs: setup
	$(BIN)/mkdocs build --strict
