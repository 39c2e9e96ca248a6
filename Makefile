# Needs only Python and make. uv is taken from PATH, or installed into .uv/.
PYTHON ?= python3
UV := $(shell command -v uv || echo .uv/bin/uv)
BIN := .venv/bin
READY := .venv/.ready

.PHONY: serve install test lint bench setup

serve: $(READY)
	$(BIN)/qmlxd serve $(MODEL) $(ARGS)

install: $(READY)
	$(BIN)/qmlxctl service install $(MODEL) $(ARGS)

test: $(READY)
	UV="$(abspath $(UV))" $(BIN)/pytest -n 4 --dist worksteal $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m tools.bench $(ARGS)

setup: $(READY)

$(READY): pyproject.toml | $(UV)
	"$(UV)" venv --quiet --allow-existing .venv
	"$(UV)" pip install --quiet --python $(BIN)/python --editable ".[vlm]" --group dev
	touch $@

# Debian's Python may lack venv, and another may lack pip.
.uv/bin/uv:
	$(PYTHON) -m pip install --quiet --target .uv uv || { $(PYTHON) -m venv .uv && .uv/bin/pip install --quiet uv; }
