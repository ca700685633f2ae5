# `make run` and `make test` do all of their own set-up.

BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: run demo test test-fleet test-oldest lint generate

run: .venv/ready-to-run
	$(BIN)/sojourn run $(ARGS)

demo: .venv/ready-to-run
	docker build -f docker/Dockerfile --target server -t sojourn .
	docker build -f docker/Dockerfile --target vehicle -t sojourn-vehicle .
	test -d docker/demo || $(BIN)/sojourn deploy init docker/demo docker/demo.toml --vehicles 6
	docker compose -f docker/compose.yaml up -d

# These start real SuperLinks, SuperNodes and Ray. They have real deadlines, so they run one by one.
FLEET_TESTS := tests/deploy/test_demo.py tests/test_flower.py tests/test_cluster.py \
	tests/strategies/test_real_cut_link.py

test: .venv/ready-to-test
	$(BIN)/pytest -n 2 --dist loadfile $(addprefix --ignore=,$(FLEET_TESTS)) $(ARGS)

test-fleet: .venv/ready-to-test
	$(BIN)/pytest $(FLEET_TESTS) $(ARGS)

test-oldest:
	scripts/test-oldest $(ARGS)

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
