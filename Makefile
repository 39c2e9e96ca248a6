# Needs only Python and make. uv is taken from PATH, or PYTHON installs it into .uv/.
PYTHON ?= python3
# The Python of .venv/. If the machine has none that fits, uv fetches one; a later one may have no MLX.
UV_PYTHON ?= >=3.11,<3.16
UV := $(shell command -v uv || echo .uv/bin/uv)
BIN := .venv/bin
READY := .venv/.ready

.PHONY: serve install test lint bench release setup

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

release: $(READY)
	UV="$(abspath $(UV))" $(BIN)/python -m tools.release $(ARGS)

setup: $(READY)

$(READY): pyproject.toml | $(UV)
	"$(UV)" venv --quiet --allow-existing --python "$(UV_PYTHON)" .venv
	"$(UV)" pip install --quiet --python $(BIN)/python --editable ".[vlm]" --group dev
	touch $@

# Debian's Python may lack venv, and another may lack pip.
.uv/bin/uv:
	$(PYTHON) -m pip install --quiet --target .uv uv || { $(PYTHON) -m venv .uv && .uv/bin/pip install --quiet uv; }
