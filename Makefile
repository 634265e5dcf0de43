PYTHON ?= python3
BIN := .venv/bin

QUICK := tests/test_*.py tests/strategies tests/base tests/callbacks tests/_lightning/test_logs.py
QUICK += $(addprefix tests/_engine/,test_seams.py checkpoint/test_resume.py data/test_indexed.py module/test_state.py)
QUICK += $(addprefix tests/_engine/,sites/test_results.py workers/test_own_state.py)

.PHONY: demo quick test lint docs

demo: .venv/examples.installed
	$(BIN)/python examples/quickstart.py

quick: .venv/dev.installed
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not slow" $(QUICK) $(ARGS)

# Many tests wait for a timeout or a peer, so it takes three at a time to keep two cores busy.
test: .venv/dev.installed .venv/seaweedfs
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal $(ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/docs.installed
	$(BIN)/mkdocs build --strict

# The tests of sites start this S3 server. Without micromamba they skip, and say why.
.venv/seaweedfs: | .venv/dev.installed
	if command -v micromamba; then micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge seaweedfs; fi

.venv/%.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
