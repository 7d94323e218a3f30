PYTHON ?= python3
VENV ?= .venv
PROFILE ?= quick
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: reports test test-kernels test-notebooks test-gpu visit test-clusters test-wheel test-front-ends test-slow scorecard threads mutants stream-mutants bench gpu-readings lint lab doctor install

reports: $(READY)
	$(BIN)/dsrepro report $(ONLY) --profile $(PROFILE) $(if $(DEVICE),--device $(DEVICE))

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# Compiles DeepSpeed's own Adam kernels, which takes minutes.
test-kernels: $(READY)
	$(BIN)/pytest -m "kernels and not gpu"

# Runs the issue notebooks at reduced size.
test-notebooks: $(READY)
	$(BIN)/pytest -m notebooks --numprocesses 2

# Two nodes, started directly, by a private Slurm, and by ssh in network namespaces.
test-clusters: $(READY)
	$(BIN)/pytest -m clusters

# Builds the wheel, and installs it and this repository's git URL into new environments.
test-wheel: $(READY)
	$(BIN)/pytest -m wheel

# Watches each launcher and front end. TRL, Lightning and LLaMA-Factory are installed into new environments.
test-front-ends: $(READY)
	$(BIN)/pytest -m front_ends --numprocesses 2 --dist loadgroup

# The five above, and the faults and reproducers that need whole commands. SKIP names markers to leave out.
test-slow: $(READY)
	$(BIN)/pytest -m "(kernels or notebooks or clusters or wheel or front_ends or slow) and not gpu$(foreach marker,$(SKIP), and not $(marker))" \
		--numprocesses 2 --dist loadgroup --durations 10

scorecard: $(READY)
	$(BIN)/python benchmarks/scorecard.py

# ONLY takes cases of benchmarks/threads, or a set of them: first, fresh or third.
threads: $(READY)
	$(BIN)/python benchmarks/thread_scorecard.py $(ONLY)

mutants: $(READY)
	$(BIN)/python benchmarks/mutants.py

stream-mutants: $(READY)
	$(BIN)/python benchmarks/stream_mutants.py

bench: $(READY)
	$(BIN)/python benchmarks/bench.py $(ONLY)

gpu-readings: $(READY)
	$(BIN)/python benchmarks/gpu_readings.py

# PYTEST takes more of pytest's flags, such as --numprocesses 4 --dist loadgroup.
test-gpu: $(READY)
	$(BIN)/python -m pytest -m gpu $(PYTEST)

# A short job on a GPU node, from the pack in DSREPRO_PACK. It installs by itself, within its time limit.
# DEVICE=cpu rehearses it, and VISIT takes more flags, such as --minutes 20.
visit:
	$(PYTHON) lib/dsrepro/packing/visit.py $(or $(RESULTS),visit-results) $(if $(DEVICE),--device $(DEVICE)) $(VISIT)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# LAB takes more of Jupyter's flags, such as --ip=0.0.0.0 in a container.
lab: $(READY)
	PATH="$(abspath $(BIN)):$$PATH" jupyter lab --allow-root --LabApp.expose_app_in_browser=True \
		--ContentsManager.files_handler_class=dsrepro.publish.lab_files.ReportFiles $(LAB)

doctor: $(READY)
	$(BIN)/dsrepro doctor

install: $(READY)

# Under a lock, since two makes may start at once. With a pack, over $(PYTHON)'s own torch and with no network.
$(READY): requirements.txt pyproject.toml
ifdef DSREPRO_PACK
	flock Makefile $(PYTHON) lib/dsrepro/packing/install.py $(VENV)
else
	flock Makefile sh -c 'test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)'
	flock Makefile $(BIN)/pip install --quiet -r requirements.txt --editable .
	@# pip does not compile an editable package. Under PYTHONDONTWRITEBYTECODE, each command would do it anew.
	$(BIN)/python -m compileall -q lib
endif
	touch $@
