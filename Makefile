# `make run` and `make test` do all of their own set-up.

BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: run test lint generate

run: .venv/ready-to-run
	$(BIN)/sojourn run $(ARGS)

test: .venv/ready-to-test
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: .venv/ready-to-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: .venv/ready-to-test
	$(BIN)/python scripts/generate.py

.venv/ready-to-%: pyproject.toml scripts/set-up
	scripts/set-up $*
	touch $@
