PYTHON ?= python3
BIN := .venv/bin
APT := scripts/apt-install

.PHONY: run test lint bench fuzz clean

run: .venv/has-fpm
	$(BIN)/fpm serve examples.hello:application

test: lint
	$(APT) tests/apt-packages.txt
	$(BIN)/python -m compileall -q fpm tests
	$(BIN)/pytest --numprocesses 4 --dist worksteal $(ARGS)

lint: .venv/has-test-tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-peers
	$(BIN)/python -m bench $(ARGS)

fuzz: .venv/has-test-tools
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m tests.fuzz $(ARGS)

clean:
	rm -rf .venv build dist *.egg-info

$(BIN)/pip:
	$(PYTHON) -c 'import ensurepip' 2>/dev/null || echo python3-venv | $(APT) -
	$(PYTHON) -m venv .venv

.venv/has-fpm: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/has-test-tools: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

.venv/has-peers: .venv/has-fpm $(wildcard bench/*.txt)
	$(APT) bench/apt-packages.txt
	$(BIN)/pip install --quiet --requirement bench/requirements.txt
	-xargs -n 1 $(BIN)/pip install --quiet < bench/optional-requirements.txt
	touch $@
