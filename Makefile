# The version in .python-version, or else python3. pyenv resolves no other in this directory.
PRINT_PATH := -c 'import sys; print(sys.executable)'
PYTHON ?= $(shell python$(shell cat .python-version) $(PRINT_PATH) 2>/dev/null || echo python3)
BIN := .venv/bin
# The last transformers release with NEZHA. Tests run it in a subprocess, as a test oracle.
ORACLE := .venv/transformers4

.PHONY: install demo test gpu lint wheel

install: .venv/installed

.venv/installed: setup.cfg
	cd / && $(PYTHON) -m venv "$(CURDIR)/.venv"
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-for-tests: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev,datasets,deepspeed,onnx,serve]'
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(ORACLE) \
		transformers==4.57.6 tokenizers==0.22.2 huggingface-hub==0.36.2
	touch $@

demo: install
	$(BIN)/python recipes/demo.py

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --cov

DATA ?= data
gpu: .venv/installed-for-tests
	$(BIN)/pytest -m gpu --numprocesses 4
	$(BIN)/python -m benchmarks.gpu "$(DATA)"

wheel: install
	.ci/wheel
