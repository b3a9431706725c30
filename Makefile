PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: setup demo guides test test-install test-slurm gpu-check lint format reference

setup: $(READY)

$(READY): pyproject.toml .ci/constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0 --constraint .ci/constraints.txt
	$(BIN)/python -m pip install --quiet --editable '.[dev]' --constraint .ci/constraints.txt
	touch $@

demo: setup
	$(BIN)/seqtool eval-ppl +data=sample

# It runs the manual's guides as written. ARGS goes to the script.
guides: setup
	$(BIN)/python scripts/run_guides.py $(ARGS)

# Three workers keep two cores busy, as some tests wait out a timeout.
# Rewriting asserts would have each compile every test anew, and all of Hydra and Hypothesis too.
# A failure shows its local variables instead, and `pytest --last-failed` explains the assert.
test: setup
	$(BIN)/python -m compileall -q -j 0 seqtool scripts tests
	$(BIN)/pytest -q --assert=plain --showlocals -n 3 --dist loadfile --no-loadscope-reorder

test-install: setup
	scripts/check_install.sh $(BIN)/python

# As root, with Debian's slurm-wlm, munge and iproute2.
test-slurm: setup
	scripts/with_slurm.sh $(BIN)/pytest -q -m slurm tests/scale/test_slurm.py

# It installs nothing, since a GPU node may have no network. ARGS goes to the script.
GPU_CHECK = $(or $(wildcard $(BIN)/python),$(PYTHON)) -m scripts.gpu_check

gpu-check:
	$(GPU_CHECK) $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

reference: setup
	$(BIN)/python -m scripts.reference

# Benchmarks and parity checks. DATA is the folder of public files; ARGS goes to the script.
PEERS := .venv-peers
NEED_DATA = $(or $(DATA),$(error Name the folder of public files: make $@ DATA=<folder>))

.PHONY: peers bench bench-train bench-gpu bench-scale bench-size parity

peers: $(PEERS)/.installed

# OpenVINO needs only NumPy. Its other declared dependency is its telemetry, which is left out.
$(PEERS)/.installed: scripts/peers.txt .ci/constraints.txt
	test -x $(PEERS)/bin/python || $(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet torch==2.13.0 --constraint .ci/constraints.txt
	$(PEERS)/bin/python -m pip install --quiet --requirement $< --constraint .ci/constraints.txt
	$(PEERS)/bin/python -m pip install --quiet --no-deps openvino==2026.5.1
	touch $@

bench: setup peers
	$(BIN)/python -m scripts.bench.scoring --data "$(NEED_DATA)" $(ARGS)

bench-train: setup peers
	$(BIN)/python -m scripts.bench.training --data "$(NEED_DATA)" $(ARGS)

bench-gpu:
	$(GPU_CHECK) --parts bench-0.5b bench-8b $(ARGS)

bench-scale: setup
	$(BIN)/python -m scripts.bench.scale $(ARGS)

bench-size: setup
	$(BIN)/python -m scripts.bench.size $(ARGS)

parity: setup peers
	$(BIN)/python -m scripts.parity --data "$(NEED_DATA)" $(ARGS)
