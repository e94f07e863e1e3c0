PYTHON ?= python3
PICKET_TEST_DATA ?=
# The latest MLServer and ONNX Runtime have no build for Python 3.15.
PEER_PYTHON ?= python3.14
BENCH_DATA := $(or $(PICKET_TEST_DATA),data)

.PHONY: demo test check bench

demo: .venv-demo/installed
	.venv-demo/bin/picket demo $(ARGS)

test: .venv/installed
	.venv/bin/pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

check: .venv/installed build/packages
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	cd build/packages && ../../.venv/bin/mypy --config-file ../../pyproject.toml
	cd build/packages && ../../.venv/bin/lint-imports ../../pyproject.toml

# mypy and import-linter cannot follow setuptools' package-dir, so links give them that layout.
build/packages: $(wildcard picket/*.py)
	rm -rf $@/picket
	mkdir -p $@/picket
	ln -s $(addprefix ../../../,app training migrations $^) $@/picket/

bench: .venv/installed .venv-peers/installed .venv-mlserver/installed
	.venv/bin/python -m benchmarks --data $(BENCH_DATA) $(ARGS)

# Creates a virtual environment in the target's directory. uv installs much faster than pip.
define create_environment
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check uv
	$(@D)/bin/uv pip install --quiet --compile-bytecode --python $(@D) $(1)
	touch $@
endef

.venv-demo/installed: pyproject.toml constraints.txt
	$(call create_environment,-c constraints.txt -e .)

.venv/installed: pyproject.toml constraints.txt
	$(call create_environment,-c constraints.txt -e '.[dev]')

.venv-peers/installed .venv-mlserver/installed: override PYTHON = $(PEER_PYTHON)

.venv-peers/installed: benchmarks/peers/requirements.txt
	$(call create_environment,-r $<)

# MLServer pins an older FastAPI than the other peers use.
.venv-mlserver/installed: benchmarks/peers/requirements-mlserver.txt
	$(call create_environment,-r $<)
