PYTHON ?= python3
BIN := .venv/bin
COURSE := .venv/.course
READY := .venv/.installed
NOTEBOOKS ?= labs
NBVAL := $(BIN)/pytest --nbval --nbval-current-env --nbval-sanitize-with labs/nbval.cfg --nbval-cell-timeout 600
# These start kernels and interpreters of their own, so they can run beside the other tests.
APART := tests/test_experiments.py tests/test_stand_in.py tests/test_stand_in_notebooks.py tests/test_gpu_doctor.py

.PHONY: lab fetch test test-library test-apart test-notebooks test-browser test-full test-gpu lint bench refresh

lab: $(COURSE)  ## open your own copy of the course, in lablib-course/: make lab LAB_ARGS=--no-browser
	$(BIN)/lablib lab $(LAB_ARGS)

fetch: $(COURSE)  ## download the course's models
	$(BIN)/lablib fetch

test: test-library test-apart test-notebooks  ## the library's tests, then every notebook under strict nbval

test-library: $(READY)
	$(BIN)/pytest $(addprefix --ignore=,$(APART))

test-apart: $(READY)
	$(BIN)/pytest $(APART)

test-notebooks: $(READY)
	$(NBVAL) $(NOTEBOOKS)

test-browser: $(READY)  ## every widget in real JupyterLab; skips if there is no Chromium on the PATH
	$(BIN)/pytest tests/browser

test-full: test  ## adds big models, whole grids and long campaigns
	$(BIN)/pytest -m full

test-gpu: $(READY)  ## each test skips, saying why, where its hardware is absent
	$(BIN)/pytest -m gpu tests/gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python tools/lint_notebooks.py
	$(BIN)/mypy

bench: $(READY)  ## run it on an otherwise idle machine
	for script in benchmarks/bench_*.py; do $(BIN)/python $$script || exit 1; done

refresh: $(READY)  ## run notebooks again and save their outputs: make refresh NOTEBOOKS=labs/00_start_here.ipynb
	$(BIN)/python tools/refresh_notebooks.py $(NOTEBOOKS)

$(COURSE): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("lablib needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing into .venv. The first time takes a few minutes."
	$(BIN)/pip install --quiet -c constraints.txt -e '.[course]'
	touch $@

$(READY): $(COURSE)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[course,dev,triton]'
	touch $@
