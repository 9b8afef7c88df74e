# Each target sets up what it needs, in .venv. Pass flags on with ARGS="--minutes 5".
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
EVOLENS := $(BIN)/evolens
SWEEP ?= tabs

.DEFAULT_GOAL := help
.PHONY: help install search demo sweep test lint bench

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "  make %-8s %s\n", $$1, $$2 }' Makefile

install: .venv/.all ## Install Evolens with every extra

search: .venv/.train ## Evolve a network for MNIST, in 20 minutes
	$(EVOLENS) search $(ARGS)

demo: .venv/.train ## Train, test, export and inspect on synthetic tab frames
	$(EVOLENS) synth runs/demo-frames --count 600 --size 640
	@set -e; run=runs/demo-$$(date +%Y%m%d-%H%M%S); set -x; \
	$(EVOLENS) fit --config tabs.yaml --data.root runs/demo-frames --out $$run $(ARGS); \
	$(EVOLENS) test $$run; \
	$(EVOLENS) export $$run; \
	$(EVOLENS) inspect $$run/model.onnx runs/demo-frames/test/zangwu; \
	{ set +x; } 2>/dev/null; echo "The report is $$run/report.html"

sweep: .venv/.train ## Create a W&B sweep and start an agent (SWEEP=tabs or search)
	$(EVOLENS) sweep $(SWEEP) $(ARGS)

test: .venv/.dev ## Run the tests
	$(BIN)/pytest -q -n 2 --dist loadfile $(ARGS)

lint: .venv/.dev ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.bench ## Time the fast paths beside their peers
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	@command -v $(PYTHON) >/dev/null || { echo "$(PYTHON) is not installed. Install it, or give its path: make PYTHON=PATH" >&2; exit 1; }
	$(PYTHON) -m venv .venv

# A stamp for each set of extras. pip, not a faster installer, so that local wheels are used.
EXTRAS.train := train
EXTRAS.all := all
EXTRAS.dev := all,dev
EXTRAS.bench := all,bench
.venv/.train .venv/.all .venv/.dev .venv/.bench: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e ".[$(EXTRAS$(@F))]"
	@touch $@
