PYTHON ?= python3
VENV ?= .venv
PROFILE ?= quick
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: reports test test-kernels test-notebooks test-gpu lint lab doctor install

reports: $(READY)
	$(BIN)/dsrepro report $(ONLY) --profile $(PROFILE) $(if $(DEVICE),--device $(DEVICE))

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# Compiles DeepSpeed's own Adam kernels, which takes minutes.
test-kernels: $(READY)
	$(BIN)/pytest -m kernels

# Runs the five issue notebooks at reduced size.
test-notebooks: $(READY)
	$(BIN)/pytest -m notebooks --numprocesses 2

test-gpu: $(READY)
	$(BIN)/pytest -m gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lab: $(READY)
	$(BIN)/jupyter lab

doctor: $(READY)
	$(BIN)/dsrepro doctor

install: $(READY)

$(READY): requirements.txt pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements.txt --editable .
	touch $@
