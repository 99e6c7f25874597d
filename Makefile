# Each target works alone in a fresh clone. `make test TORCH=2.14.1` picks another torch release.
TORCH ?= 2.13.0
PYTHON ?= python3
VENV ?= .venv-$(TORCH)
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
INSTALL := $(BIN)/pip install --quiet $(PIP_ARGS) "torch==$(TORCH)" --editable

.PHONY: accuracy backends bench check check-routes cuda test test-install test-models test-releases test-slow test-wide lint docs prove scoreboard speed sweep

check: $(INSTALLED)
	$(BIN)/primrefs check $(ARGS)

# Slow: every sample is traced, and for ONNX translated too. ARGS narrows it.
ROUTE := $(BIN)/primrefs check $(ARGS)
BACKEND := $(ROUTE) --require gradients $(if $(findstring --ops,$(ARGS)),,--ops all)
ROUTES := route-aten route-stable route-export route-onnx
.PHONY: $(ROUTES)
check-routes: $(ROUTES)
route-aten route-stable: route-%: $(INSTALLED)
	$(BACKEND) --target tests/routes/backend.py:$* --semantics $* --known tests/routes/backend.toml
route-export: $(INSTALLED)
	$(ROUTE) --target export:primrefs --known tests/routes/export.toml
route-onnx: $(INSTALLED)
	$(ROUTE) --target onnxruntime:primrefs --semantics stable --known tests/routes/onnxruntime.toml

# Minutes for each op. It passes over those that are stored, so it can be stopped and run again.
sweep: $(INSTALLED)
	$(BIN)/python -m dev.sweep $(ARGS)

prove: $(INSTALLED)
	$(BIN)/python -m dev.proofs $(ARGS)

bench: $(INSTALLED)
	$(BIN)/python -m dev.bench $(ARGS)

# The figures of parts that ARGS leaves out stay as they are.
speed: $(INSTALLED)
	$(INSTALL) ".[bench,models]"
	mkdir -p build
	$(BIN)/python -m dev.bench --json build/bench.json $(ARGS)
	$(BIN)/python -m dev.bench.page docs/speed.md build/bench.json docs/speed.csv

PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup
test: $(INSTALLED)
	$(PYTEST) -m "not slow and not models and not install" $(ARGS)

# The tests that compile, export, start processes or sweep every dtype.
test-slow: $(INSTALLED)
	$(PYTEST) -m "slow and not wide and not models and not install" $(ARGS)

# What the two above leave of the widest cross products. tests/tiers.py gives their shares.
test-wide: $(INSTALLED)
	$(PYTEST) -m "wide and not models and not install" $(ARGS)

# Each is TORCH:PYTHON, as in .github/workflows/test.yml. One that fails does not stop the rest.
RELEASES ?= 2.11.0:3.12 2.13.0:3.11 2.14.1:3.11 2.16.0:3.12
test-releases:
	@failed=; for pair in $(RELEASES); do \
		torch=$${pair%:*} python=python$${pair#*:}; \
		$(MAKE) -k test test-slow test-wide TORCH=$$torch PYTHON=$$python VENV=.venv-$$torch-$$python || failed="$$failed $$pair"; \
	done; \
	[ -z "$$failed" ] || { echo "failed:$$failed" >&2; exit 1; }

# Installs a wheel, an sdist and a git URL into a new environment, and rehearses .ci/cuda.py.
test-install: $(INSTALLED)
	$(BIN)/pytest -m install tests/test_install.py $(ARGS)

# On a machine with no network, run the script itself.
cuda: $(INSTALLED)
	$(BIN)/python .ci/cuda.py build/cuda $(ARGS)

# Downloads two pretrained models from the Hugging Face hub, about 600 MB.
test-models: $(VENV)/.models
	$(BIN)/pytest -m models tests/integration $(ARGS)

# mypy finds a package by its folder's name, so it gets a link called primrefs.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --cache-dir .mypy_cache/ci .ci/*.py
	scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT && ln -s "$(CURDIR)" "$$scratch/primrefs" && \
	ln -s "$(CURDIR)/dev" "$$scratch/dev" && \
	cd "$$scratch" && MYPYPATH=. "$(abspath $(BIN))/mypy" --config-file primrefs/pyproject.toml \
		--cache-dir "$(CURDIR)/.mypy_cache" \
		-p primrefs.refs -p primrefs.decomps -p primrefs.opinfos -p primrefs.tools -p dev

docs: $(INSTALLED)
	$(BIN)/python -m dev.pages.stub refs/__init__.pyi
	$(BIN)/ruff format --quiet refs/__init__.pyi
	$(BIN)/python -m dev.pages.reference docs/ops.md
	$(BIN)/python -m dev.pages.primitives docs/primitives.md

accuracy: $(INSTALLED)
	$(BIN)/python -m dev.pages.accuracy docs/accuracy.md

BOARDS := scoreboard-examples scoreboard-eager scoreboard-compilers
.PHONY: $(BOARDS)
scoreboard: $(BOARDS)
scoreboard-examples: SCORED = torch-decomps
scoreboard-examples: SCORING = --ops all --semantics stable --dtypes float32
scoreboard-eager: SCORED = aten torch-decomps refs
scoreboard-eager: SCORING = --ops all --semantics aten
scoreboard-compilers: SCORED = compile:inductor onnxruntime
scoreboard-compilers: SCORING = --semantics aten

# Findings are the point here, so only a status above 1 stops it.
$(BOARDS): scoreboard-%: $(INSTALLED)
	mkdir -p build/scoreboard/$*
	for target in $(SCORED); do \
		$(BIN)/primrefs check --target $$target $(SCORING) \
			--json build/scoreboard/$*/$${target#*:}.json > /dev/null || [ $$? = 1 ] || exit; \
	done
	$(if $(filter examples,$*),$(BIN)/python -m dev.proofs --target torch-decomps --save > /dev/null || [ $$? = 1 ])
	$(BIN)/python -m dev.pages.scoreboard docs/scoreboard.md $* \
		$(patsubst %,build/scoreboard/$*/%.json,$(subst compile:,,$(SCORED)))

# Without their dependencies, which would bring another torch and a telemetry package.
BACKENDS := openvino==2026.5.1 executorch==1.4.1 torchao==0.18.0 ruamel.yaml tabulate flatbuffers \
	iree-turbine==3.9.0 iree-base-compiler==3.14.0 iree-base-runtime==3.14.0 decorator ml_dtypes

# Fits each of examples/backends, and ONNX Runtime. These versions go with torch 2.13.0.
backends: $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps $(BACKENDS)
	mkdir -p build/profiles
	$(BIN)/python -m dev.pages.fits docs/scoreboard.md build/profiles

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) ".[test,lint,onnx,prove]"
	touch $@

$(VENV)/.models: $(INSTALLED)
	$(INSTALL) ".[models]"
	touch $@
