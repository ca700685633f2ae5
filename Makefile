# `make run` and `make test` do all of their own set-up.

BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: run test lint generate benchmark

run: .venv/ready
	$(BIN)/sojourn run $(ARGS)

test: .venv/ready
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: .venv/ready
	$(BIN)/python scripts/generate.py

.venv/ready: pyproject.toml scripts/set-up
	scripts/set-up
	touch $@
