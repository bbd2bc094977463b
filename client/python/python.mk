# The Python package's part of `make test`, `lint`, `format` and `gpu-kit`. Its tools have an
# environment of their own, which the C++ targets never need.

PYTHON_ENV := $(CACHE)/python-$(shell sha256sum client/python/environment.yml | cut -c1-12)
PYTHON := $(PYTHON_ENV)/bin/python
PYTHON_STUBS := client/python/gemmd/v1/service_pb2_grpc.py

.PHONY: python-test python-lint python-format wheel

test: python-test
lint: python-lint
format: python-format
gpu-kit: wheel
test-compatibility: $(PYTHON_STUBS)

python-test: $(BUILD)/build.ninja $(PYTHON_STUBS) ## Run the Python tests; pass flags in PYTEST_ARGS
	$(NINJA) gemmd gemmctl
	GEMMD_TEST_SERVER=$(abspath $(BUILD)/bin/gemmd) PYTHONPATH=$(CURDIR)/client/python \
	  $(PYTHON) -m pytest $(PYTEST_ARGS)

python-lint: $(PYTHON_STUBS)
	$(PYTHON) -m ruff check --quiet
	$(PYTHON) -m ruff format --quiet --diff
	$(PYTHON) -m mypy bench/peers bench/run-bench deploy/wheel
	$(PYTHON) -m mypy client/python/gemmd client/python/*.py examples/python

python-format: $(PYTHON_ENV)/.ready
	$(PYTHON) -m ruff check --quiet --select=I --fix
	$(PYTHON) -m ruff format --quiet

wheel: $(PYTHON_ENV)/.ready ## dist/gemmd_client-*.whl: the Python client
	rm -f dist/gemmd_client-*.whl
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir dist .

$(PYTHON_ENV)/.ready:
	scripts/setup-env client/python/environment.yml $(PYTHON_ENV)

$(PYTHON_STUBS): $(PYTHON_ENV)/.ready client/python/hatch_build.py $(shell find proto -name '*.proto')
	$(PYTHON) client/python/hatch_build.py
