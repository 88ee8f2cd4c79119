# Each target sets up what it needs: uv in .tools, then Python 3.14 and the packages in .venv.
UV := .tools/bin/uv
RUN := $(UV) run --compile-bytecode

.PHONY: demo test test-slow lint docs notebooks

demo: $(UV)
	$(RUN) --no-dev bayesrobust demo

test: $(UV)
	$(RUN) pytest -n 2 --dist worksteal -m "not slow"

test-slow: $(UV)
	$(RUN) pytest -n 2 --dist worksteal -m slow

lint: $(UV)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports --no-cache

docs: $(UV)
	$(RUN) mkdocs build --strict

notebooks: $(UV)
	$(RUN) python examples/run.py

$(UV):
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv
