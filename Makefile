# A version or a path. uv finds that Python, or downloads it.
PYTHON ?= $(shell cat .python-version)
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
UV := .cache/uv/bin/uv
LOCK := $(UV) pip compile --quiet --upgrade --universal --python $(PYTHON) --no-annotate \
	--custom-compile-command "make lock"
# A quick pass through every library, for the lowest versions that we support.
CORE_TESTS := tests/kernels/test_jit.py tests/runtime/test_parallel.py tests/config tests/dags/test_parse.py \
	$(patsubst %,tests/sources/test_%.py,formats parsing sql warehouses) \
	tests/log/test_unmatched_responses.py tests/quality/test_checks.py tests/scaffold/test_init.py \
	$(patsubst %,tests/policies/test_%.py,grids pools) tests/kernels/test_probabilities.py \
	tests/pipeline/test_commands.py \
	$(patsubst %,tests/study/test_%.py,command observations regression) \
	tests/queue/test_cli.py tests/queue/test_database.py tests/report/test_stored_runs.py
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Each Airflow task is a new process, which would otherwise compile every module's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-study airflow test test-slow test-services test-lowest lint validate bench lock

demo: .venv/installed
	@$(BIN)/python -m scripts.demo

demo-study: .venv/installed-dev
	@$(BIN)/python -m scripts.demo_study

airflow: .venv/installed
	@$(BIN)/python -m scripts.serve_airflow

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2

test-slow: .venv/installed-dev
	$(BIN)/pytest -q -m "slow and not services" -n 2 --dist loadfile

test-services: .venv/installed-dev
	$(BIN)/pytest -q -m services -n 2 --dist loadfile --ignore tests/dags/test_celery.py
	$(BIN)/pytest -q -m services tests/dags/test_celery.py

test-lowest: $(UV)
	@$(UV) venv --quiet --clear --python $(PYTHON) .venv-lowest
	@$(UV) pip install --quiet --python .venv-lowest --resolution lowest-direct --editable ".[postgres]"
	@$(UV) pip install --quiet --python .venv-lowest --constraints requirements-dev.txt hypothesis pytest
	PATH="$(CURDIR)/.venv-lowest/bin:$$PATH" .venv-lowest/bin/pytest -q -p no:cacheprovider $(CORE_TESTS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

validate: .venv/installed
	$(BIN)/python -m benchmarks.validate $(ARGS)

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.bench $(ARGS)

lock: $(UV)
	$(LOCK) pyproject.toml --extra postgres --extra s3 --extra celery -o requirements.txt
	$(LOCK) --group dev -c requirements.txt -o requirements-dev.txt

$(UV):
	@python3 -m venv .cache/uv
	@.cache/uv/bin/pip install --quiet --disable-pip-version-check uv

.venv/pyvenv.cfg: .python-version | $(UV)
	@$(UV) venv --quiet --clear --seed --python $(PYTHON) .venv

.venv/installed: .venv/pyvenv.cfg requirements.txt pyproject.toml
	@echo "Installing into .venv; this takes a few minutes, once."
	@$(PIP) --no-deps -r requirements.txt -e .
	@touch $@

# torch stays out of the lock, because its build differs from machine to machine.
.venv/installed-dev: .venv/installed requirements-dev.txt
	@$(PIP) -r requirements-dev.txt -c requirements.txt torch==2.16.0
	@touch $@
