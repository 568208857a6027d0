PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench gpu-check

demo: .venv/.train
	$(BIN)/geoscaffold demo --out runs/demo $(ARGS)

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

# mypy and lint-imports see these three folders only through their links, which a zip download may have lost.
lint: .venv/.dev
	for name in backbones callbacks configs; do test -d src/geoscaffold/$$name || ln -sf ../../$$name src/geoscaffold; done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

bench: .venv/.train
	$(BIN)/python -m benchmarks $(ARGS)

gpu-check: .venv/.train
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# .venv/.NAME marks that the extra NAME is installed.
.venv/.train .venv/.dev: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[$*]'
	touch $@
