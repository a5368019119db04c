PYTHON ?= python3
BIN := .venv/bin
# Containers often set this, and each of the tests' many processes would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: lab test test-notebooks lint export check-export docs outputs

lab: .venv/.user
	$(BIN)/imgtoolkit lab --open nbs/index.ipynb $(ARGS)

# One thread per process: the notebooks and the tests each run two at a time.
test: check-export
	$(MAKE) -j 2 lint test-notebooks
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# pytest runs the tour, in a browser. nbdev's workers end without deleting their temporary folders.
test-notebooks: .venv/.dev
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && TMPDIR=$$scratch \
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test --n-workers 2 --timing --skip-file-re '^[_.]|^index\.'

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

export: .venv/.dev
	$(BIN)/ruff format nbs
	$(BIN)/python scripts/export.py

check-export: .venv/.dev
	$(BIN)/python scripts/export.py --check

docs:
	@command -v quarto >/dev/null || { \
	  echo "make docs needs Quarto on PATH. Get it from https://quarto.org/docs/get-started/,"; \
	  echo "or run: conda install -c conda-forge quarto"; exit 1; }
	$(MAKE) .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/python scripts/build_site.py

# Refresh the outputs of the tour, the gallery and the how-tos, or of NAMES="gallery index".
outputs: .venv/.dev
	$(BIN)/python scripts/outputs.py $(NAMES)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.user: settings.ini pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/.dev: settings.ini pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e ".[dev]"
	touch $@ .venv/.user
