# Each target works alone in a fresh clone. `make test TORCH=2.14.1` picks another torch release.
TORCH ?= 2.13.0
PYTHON ?= python3
VENV ?= .venv-$(TORCH)
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: bench check check-routes test test-models lint docs scoreboard

check: $(INSTALLED)
	$(BIN)/primrefs check $(ARGS)

# Slow: every sample is traced, and for ONNX translated too. ARGS narrows it.
ROUTE := $(BIN)/primrefs check --dtypes float32 $(ARGS)
check-routes: $(INSTALLED)
	$(ROUTE) --target tests/routes/backend.py:aten --semantics aten
	$(ROUTE) --target tests/routes/backend.py:stable --semantics stable
	$(ROUTE) --target export:primrefs
	$(ROUTE) --target onnxruntime:primrefs --semantics stable --known tests/routes/onnxruntime.toml

bench: $(INSTALLED)
	$(BIN)/python -m primrefs.tools.bench $(ARGS)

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

SCORED := aten torch-decomps compile:inductor onnxruntime refs

# Findings are the point here, so only a status above 1 stops it.
scoreboard: $(INSTALLED)
	mkdir -p build/scoreboard
	for target in $(SCORED); do \
		$(BIN)/primrefs check --target $$target --semantics aten \
			--json build/scoreboard/$${target#*:}.json > /dev/null || [ $$? = 1 ] || exit; \
	done
	$(BIN)/python -m primrefs.tools.scoreboard docs/scoreboard.md \
		$(patsubst %,build/scoreboard/%.json,$(subst compile:,,$(SCORED)))

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "torch==$(TORCH)" --editable ".[test,lint,onnx]"
	touch $@
