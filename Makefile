# Each target works alone in a fresh clone. `make test TORCH=2.14.1` picks another torch release.
TORCH ?= 2.13.0
PYTHON ?= python3
VENV ?= .venv-$(TORCH)
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: check test test-models lint docs

check: $(INSTALLED)
	$(BIN)/primrefs check $(ARGS)

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 $(ARGS)

# Downloads two pretrained models from the Hugging Face hub, about 600 MB.
test-models: $(INSTALLED)
	$(BIN)/pip install --quiet "torch==$(TORCH)" --editable ".[models]"
	$(BIN)/pytest -m models tests/integration $(ARGS)

# mypy finds a package by its folder's name, so it gets a link called primrefs.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT && ln -s "$(CURDIR)" "$$scratch/primrefs" && \
	cd "$$scratch" && MYPYPATH=. "$(abspath $(BIN))/mypy" --config-file primrefs/pyproject.toml \
		--cache-dir "$(CURDIR)/.mypy_cache" \
		-p primrefs.refs -p primrefs.decomps -p primrefs.opinfos -p primrefs.tools

docs: $(INSTALLED)
	$(BIN)/python -m primrefs.tools.reference docs/ops.md

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "torch==$(TORCH)" --editable ".[test,lint,onnx]"
	touch $@
