PYTHON ?= python$(shell cat .python-version)
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: install demo test test-long

install: .venv/installed

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

.venv/installed: .venv/pyvenv.cfg setup.py requirements.txt
	.venv/bin/python -m pip install --quiet --editable '.[dev]'
	.venv/bin/python -m pip install --quiet --no-deps mosaicml-streaming==0.13.0
	touch $@

demo: install
	.venv/bin/hive-mega demo

test: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports --no-cache
	.venv/bin/mypy
	.venv/bin/pytest --numprocesses 2 --dist loadfile

test-long: install
	.venv/bin/pytest --numprocesses 2 -m long
