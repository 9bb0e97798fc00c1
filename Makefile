PYTHON ?= python3
# Test processes. Some of the GPU tests need the card to themselves.
JOBS ?= $(if $(shell command -v nvidia-smi),0,2)
INSTALL = -m pip install --quiet --no-compile --constraint constraints.txt --editable

.PHONY: demo test lint

demo: .venv/installed
	.venv/bin/duoscore score examples/requests.jsonl

test: .venv-dev/installed
	OMP_NUM_THREADS=1 .venv-dev/bin/pytest --numprocesses $(JOBS) --dist loadfile $(ARGS)

lint: .venv-dev/installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/pyright --pythonpath .venv-dev/bin/python

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python $(INSTALL) .
	touch $@

.venv-dev/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-dev
	.venv-dev/bin/python $(INSTALL) ".[dev]"
	touch $@
