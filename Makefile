# The first of these that runs. From /, since pyenv would insist on .python-version here.
PYTHON ?= $(shell for v in $$(cat .python-version) 3.15 3.13 3.12; do \
	for d in . /; do (cd $$d && python$$v -c 'import sys; print(sys.executable)') 2>/dev/null && exit; done; \
	done; echo python3)

# The install leaves compiling to the first import, which would otherwise be slow every time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint

demo: .venv/installed
	.venv/bin/python -m vae_accel.cli.demo

test: .venv/installed
	.venv/bin/python -m pytest -n auto --maxprocesses 8

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

.venv/installed: pyproject.toml
	test -x .venv/bin/python || "$(PYTHON)" -m venv .venv
	.venv/bin/python -m pip install --no-compile --editable '.[test,lint,diffusers,onnxruntime,tensorrt-rtx]'
	touch $@
