PYTHON ?= python3
BIN := .venv/bin
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 3 --dist worksteal
LOCK := uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header --no-annotate

.PHONY: run test test-slow simulate mutate lint test-real bench lock

run: .venv/.run
	$(BIN)/rotator serve $(ARGS)

test: .venv/.dev
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/.dev
	$(PYTEST) -m slow $(ARGS)

simulate: .venv/.dev
	$(BIN)/python -m tests.simulation $(ARGS)
	$(BIN)/python -m tests.baseline $(ARGS)

mutate: .venv/.dev
	rm -rf mutants
	$(BIN)/mutmut run
	$(BIN)/mutmut results
	$(BIN)/mutmut export-cicd-stats
	$(BIN)/python tests/rules/score.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-real: .venv/.dev
	PYTHON=$(PYTHON) sh tests/real/run $(ARGS)

bench: .venv/.dev
	$(BIN)/python -m bench $(ARGS)

lock:
	$(LOCK) pyproject.toml --extra local --extra otel --extra vertex --group build -o requirements.txt
	$(LOCK) --group dev -c requirements.txt -o tests/requirements.txt

.venv/.run: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --require-hashes -r requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation -e .
	touch $@

.venv/.dev: .venv/.run tests/requirements.txt
	$(BIN)/python -m pip install --quiet --require-hashes -r tests/requirements.txt
	touch $@
