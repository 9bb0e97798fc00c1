PYTHON ?= python3
# Test processes. Some of the GPU tests need the card to themselves.
JOBS ?= $(if $(shell command -v nvidia-smi),0,2)
INSTALL = -m pip install --quiet --no-compile --constraint constraints.txt
# Nothing is compiled at install, so without cached bytecode every process that a test starts would compile its imports.
PYTEST = OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= .venv-dev/bin/pytest
# These run apart from the other tests. Ray gives a node 30 seconds to start, which a busy machine misses.
RAY = tests/coordinator/cluster/test_ray.py
# The default models take 10 GB.
DEFAULT_MODELS = tests/worker/test_default_models.py
# What builds and runs the image: docker, or buildah where no container engine runs.
export DOCKER ?= docker
export BUILDAH_ISOLATION ?= chroot
CPU_BASE = localhost/duoscore-cpu-base

.PHONY: demo test test-main test-ray test-default-models test-cards test-image cpu-base lint

demo: .venv/installed
	.venv/bin/duoscore score examples/requests.jsonl

test: .venv-dev/installed
ifdef ARGS
	$(PYTEST) --numprocesses $(JOBS) --dist loadfile $(ARGS)
else
	$(MAKE) --jobs=1 test-main test-ray test-default-models
endif

test-main: .venv-dev/installed
	$(PYTEST) --numprocesses $(JOBS) --dist loadfile --ignore $(RAY) --ignore $(DEFAULT_MODELS)

test-ray: .venv-dev/installed
	$(PYTEST) $(RAY)

test-default-models: .venv-dev/installed
	$(PYTEST) $(DEFAULT_MODELS)

# Compiles every kernel for five generations of cards. It takes too long to be a part of `test`.
test-cards: .venv-dev/installed
	DUO_TEST_CARDS=1 $(PYTEST) --numprocesses auto tests/patches/test_cards.py

# Builds docker/Dockerfile and scores a file in the image. With BASE=cpu, a Debian root stands in for NVIDIA's images.
ifeq ($(BASE),cpu)
test-image: cpu-base
test-image: BASES = --build-arg BUILD_IMAGE=$(CPU_BASE) --build-arg RUNTIME_IMAGE=$(CPU_BASE)
endif
test-image: .venv-dev/installed
	$(DOCKER) build --file docker/Dockerfile --tag localhost/duoscore-test $(BASES) .
	DUO_TEST_IMAGE=localhost/duoscore-test $(PYTEST) tests/test_image.py

cpu-base:
	$(DOCKER) inspect $(CPU_BASE) > /dev/null 2>&1 || docker/cpu-base.sh $(CPU_BASE)

lint: .venv-dev/installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/pyright --pythonpath .venv-dev/bin/python

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python $(INSTALL) --editable .
	touch $@

# uv installs several times faster than pip. torch comes through pip, whose settings may choose a build for this machine.
.venv-dev/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-dev
	.venv-dev/bin/python $(INSTALL) --no-deps torch uv
	.venv-dev/bin/uv pip install --quiet --python .venv-dev/bin/python --constraint constraints.txt --editable ".[dev]"
	touch $@
