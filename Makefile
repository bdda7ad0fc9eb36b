PYTHON ?= python3
BIN := .venv/bin
# As an installed wheel is. Where Python may not write bytecode, each new worker would compile it all.
COMPILE := $(PYTHON) -m compileall -q core collectives parallel_device

.PHONY: demo lab notebooks test test-quick test-versions test-hosts test-cluster test-device-types test-lab lint docs chaos bench

demo: .venv/.demo
	$(BIN)/python examples/terrain.py

# The root is this folder, so that the notebooks' links to the manual work.
lab: .venv/.lab
	$(BIN)/jupyter lab --ServerApp.root_dir=. notebooks/01-tour.ipynb $(ARGS)

# Refreshes the outputs that are committed with the notebooks.
notebooks: .venv/.dev
	$(BIN)/python tests/project/test_notebooks.py

# Left to itself, xdist starts files of few tests last, and the slowest files are among those.
test: .venv/.dev
	$(COMPILE)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# A minute's worth, which touches every layer.
QUICK := api/test_run.py backends/test_private_parts.py checkpoints/test_round_trips.py \
	eager/test_writes.py fusion/test_bits.py numpy_api/test_indexing.py runtime/test_errors.py \
	tracing/test_function.py training/test_optimizers.py whole/test_without_gathering.py
QUICK_TESTS := -m pytest --numprocesses 2 $(QUICK:%=tests/%)
test-quick: .venv/.dev
	$(COMPILE)
	$(BIN)/python $(QUICK_TESTS)

# Each is a Python from conda-forge, and a NumPy. It needs micromamba on the PATH.
VERSIONS := 3.11,numpy==2.3.2 3.14,numpy
test-versions:
	set -e; folder=$$(mktemp -d); trap 'rm -rf "$$folder"' EXIT; for pair in $(VERSIONS); do \
		python=$$folder/$$pair/bin/python; \
		micromamba create -qy -p "$$folder/$$pair" -c conda-forge "python=$${pair%,*}" pip; \
		"$$python" -m pip install --quiet "$${pair#*,}" --editable ".[quick]"; \
		"$$python" $(QUICK_TESTS); done

# Two hosts in namespaces of its own. It names any program that it lacks.
test-hosts: .venv/.dev
	$(BIN)/python -m pytest tests/cluster/on_two_hosts.py

# On a cluster, the files whose tests do not depend on local workers' names; and its slow tests.
ON_BOTH := api/test_copies.py api/test_map.py api/test_run.py autodiff base/test_structures.py \
	checkpoints cluster/test_halo.py collectives eager/test_placement.py eager/test_transfers.py \
	eager/test_variables.py eager/test_writes.py numpy_api/test_indexing.py ops/test_random.py \
	runtime/test_errors.py runtime/test_mismatch.py runtime/test_threads.py \
	tracing/test_vmap.py training/test_optimizers.py whole
test-cluster: .venv/.dev
	$(BIN)/python -m pytest --cluster $(ON_BOTH:%=tests/%)
	$(BIN)/python -m pytest --slow tests/cluster

# JupyterLab in a real browser. It needs chromium on the PATH.
test-lab: .venv/.browser
	$(BIN)/python -m pytest tests/jupyter/lab_in_browser.py

# The files whose tests do not hand NumPy's arrays to a function in `run`.
ON_ANY_TYPE := autodiff checkpoints/test_round_trips.py collectives compiler \
	eager/test_variables.py eager/test_writes.py numpy_api/test_indexing.py ops/test_nn.py \
	ops/test_ops.py ops/test_random.py tracing whole/test_without_gathering.py
test-device-types: .venv/.dev
	for types in strict cpu,strict; do $(BIN)/python -m pytest -n 2 --device-types $$types \
		$(ON_ANY_TYPE:%=tests/%) || exit; done

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/python docs/make_ops.py > docs/reference/ops.md
	$(BIN)/python docs/make_gathering.py > docs/reference/gathering.md

chaos: .venv/.dev
	$(BIN)/python tests/runtime/chaos.py --faults 1000

# The peers are large, so they get an environment of their own.
bench: .venv-bench/.installed
	$(COMPILE)
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE .venv-bench/bin/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

.venv-bench/.installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --editable . -r benchmarks/requirements.txt
	touch $@
