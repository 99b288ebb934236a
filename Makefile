# make demo | test | test-gpu | test-rdma | test-mpis | test-oldest-torch | docs | lint | setup.
# PYTHON=python3.12 chooses the interpreter for .venv.

PYTHON ?= python3
PYTEST_ARGS ?=
# One more than two cores, since many tests wait for a daemon or a timeout.
WORKERS ?= 3
# For test-gpu, where cpu makes it a rehearsal.
DEVICE ?= cuda
# For test-mpis.
MPIS ?= openmpi=5 mpich
TORCH_VERSION := 2.13.0
# The minimum in pyproject.toml.
OLDEST_TORCH_VERSION := 2.7.0
# Those of torch 2.11 and 2.13, and the newest.
TRITON_VERSIONS := 3.6.0 3.7.1 3.9.0

BIN := .venv/bin
PYTEST := env -u PYTHONDONTWRITEBYTECODE $(BIN)/python -m pytest --numprocesses $(WORKERS) \
	--dist loadfile
PIP := $(BIN)/python -m pip install --quiet
# A stamp is written when its step has finished, so an interrupted set-up resumes there.
STAMPS := .venv/stamps

# Directories are listed so that a removed file causes a rebuild too.
NATIVE_INPUTS := setup.py pyproject.toml $(wildcard csrc csrc/*/ csrc/*/*.cc csrc/*/*.h)
CXX_FILES = $(shell find csrc tests -name '*.cc' -o -name '*.c' -o -name '*.h')
SHELL_FILES = .ci/run hvd_sparse/cluster/slurm_ssh/ssh $(shell find * -path build -prune -o \( -name '*.sh' -o -name '*.sbatch' \) -print)

.PHONY: torch tritons setup demo test test-extra test-gpu test-kernels soak soak-elastic growth \
	soak-faults fault-costs test-rdma test-mpis test-oldest-torch docs lint always
.NOTPARALLEL:

setup: $(STAMPS)/package $(STAMPS)/horovod

torch: $(STAMPS)/torch-$(TORCH_VERSION)

tritons: $(TRITON_VERSIONS:%=$(STAMPS)/triton-%)

demo: setup
	$(BIN)/hvd-sparse demo

test: setup
	$(PYTEST) -m 'not extra' $(PYTEST_ARGS)

# Costly variants, which CI runs too.
test-extra: setup
	$(PYTEST) -m extra $(PYTEST_ARGS)

# It installs nothing, so it needs no network. Without .venv, it runs in PYTHON's environment.
GPU_PYTHON = $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
test-gpu:
	$(GPU_PYTHON) setup.py --quiet build_ext --inplace
	PYTHONPATH="$$PWD:$$PWD/tests$${PYTHONPATH:+:$$PYTHONPATH}" $(GPU_PYTHON) tests/gpu/prove.py $(DEVICE) $(PARTS)

# Every Triton for every GPU. CI compiles half of these pairs.
test-kernels: setup tritons
	HVD_SPARSE_TEST_ALL_PAIRS=1 $(PYTEST) --dist load tests/gpu/test_compiling.py $(PYTEST_ARGS)

# Minutes long, so not part of CI.
test-rdma: setup
	tests/rdma/run.sh .venv

# It builds Horovod once for each of conda-forge's MPIS, so it is not part of CI either.
test-mpis: setup
	for package in $(MPIS); do \
		folder=build/mpi/$${package%%=*}; \
		tests/cluster/other_mpis/provide.sh .venv $$folder $$package && \
		$$folder/venv/bin/python -m pytest -o 'pythonpath=tests tests/cluster' $(PYTEST_ARGS) \
			tests/cluster/other_mpis/mpi_cases.py || exit; \
	done

# The tests that need no Horovod but real torch.distributed ranks. It is not part of CI either.
# That torch's own DDP cannot broadcast complex parameters over Gloo.
OLDEST := build/torch-$(OLDEST_TORCH_VERSION)
test-oldest-torch: $(OLDEST)/stamp | $(STAMPS)/package
	$(OLDEST)/bin/python -m pytest -m 'not extra' tests/ddp tests/transport/test_groups.py \
		tests/test_torch_private.py \
		--ignore tests/ddp/test_both_front_ends.py \
		--deselect 'tests/ddp/test_ddp.py::test_on_two_ranks[complex_parameters]' $(PYTEST_ARGS)

# Long proofs, outside CI. docs/internals/benchmarks.md has their figures.
soak growth: setup
	PYTHONPATH=tests $(BIN)/python tests/faults/$@.py

# These two need root, for the emulated hosts.
soak-faults: setup
	PYTHONPATH=tests $(BIN)/python tests/resilience/prove.py faults

fault-costs: setup
	PYTHONPATH=tests $(BIN)/python tests/resilience/prove.py costs

soak-elastic: setup
	HVD_SPARSE_TEST_ROUNDS=100 $(PYTEST) --dist load -m 'not extra' -k losing tests/torch/test_elastic.py

docs: $(STAMPS)/package
	$(BIN)/python scripts/write_reference.py
	$(BIN)/mkdocs build --quiet

lint: $(STAMPS)/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run -Werror $(CXX_FILES)
	shellcheck --external-sources --source-path=SCRIPTDIR $(SHELL_FILES)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	nanobind=$$($(BIN)/python -c 'import nanobind; print(nanobind.source_dir())')/.. && \
	python=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))') && \
	printf '%s\n' csrc/*/*.cc | xargs -P "$$(nproc)" -I FILE clang-tidy --quiet FILE -- \
		-std=c++17 -Wall -Wextra -Icsrc -isystem "$$python" -isystem "$$nanobind/include" \
		-isystem "$$nanobind/src" -isystem "$$nanobind/ext/robin_map/include"

# A working .venv is kept, unless PYTHON= names another interpreter or the checkout has moved,
# which breaks the scripts in it.
DESCRIBE := -c 'import os, sys; print(os.getcwd(), sys.base_prefix, sys.version_info[:2])'
WANTED_PYTHON := $(if $(filter file,$(origin PYTHON)),$(BIN)/python,$(PYTHON))

$(STAMPS)/venv: always
	@wanted=$$("$(WANTED_PYTHON)" $(DESCRIBE) 2>&1); \
	if [ -f $@ ]; then [ "$$wanted" = "$$(cat $@)" ] && exit; fi; \
	if [ -f $@ ] || [ "$$wanted" != "$$($(BIN)/python $(DESCRIBE) 2>&1)" ] || \
			! $(BIN)/python -m ensurepip > /dev/null 2>&1; then \
		"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 10))' || { \
			echo "Python 3.10 or later is needed. Name one: make PYTHON=python3.12" >&2; exit 1; }; \
		echo "Creating .venv" && "$(PYTHON)" -m venv --clear .venv || exit; \
	fi; \
	mkdir -p $(STAMPS) && $(BIN)/python $(DESCRIBE) > $@.partial && mv $@.partial $@

$(STAMPS)/torch-$(TORCH_VERSION): $(STAMPS)/venv
	$(BIN)/python -m pip install torch==$(TORCH_VERSION)
	@touch $@

# The stamp bears the time of the start, so that an edit during the build is not missed.
$(STAMPS)/package: $(STAMPS)/torch-$(TORCH_VERSION) $(NATIVE_INPUTS) \
		$(if $(wildcard hvd_sparse/_native*.so),,always)
	@touch $@.partial
	$(PIP) --editable '.[test]'
	@mv $@.partial $@

$(STAMPS)/horovod: $(STAMPS)/torch-$(TORCH_VERSION) $(wildcard hvd_sparse/install/*.py) \
		| $(STAMPS)/package
	$(BIN)/hvd-sparse install-horovod
	@touch $@

# For the GPU kernels' tests. They stand apart, or torch would import one in every test's ranks.
$(STAMPS)/triton-%: $(STAMPS)/venv
	$(PIP) --upgrade --target .venv/triton-$* triton==$*
	@touch $@

# conda-forge has a build for the CPU alone, where PyPI's needs gigabytes of CUDA. The op includes
# no torch header, so the one that .venv's Python built in the checkout serves here too.
TEST_TOOLS := import importlib.metadata as m; print(*(r.split(";")[0] \
	for r in m.requires("hvd_sparse") if ";" not in r or r.endswith("\"test\"")), sep="\n")

$(OLDEST)/stamp: pyproject.toml | $(STAMPS)/package
	@command -v micromamba > /dev/null || { \
		echo "micromamba is missing. Install it, as it fetches the old torch." >&2; exit 1; }
	micromamba create --yes --quiet --prefix "$$PWD/$(OLDEST)" --override-channels -c conda-forge \
		python=$$($(BIN)/python -c 'import sys; print(*sys.version_info[:2], sep=".")') pip \
		'pytorch=$(OLDEST_TORCH_VERSION)=cpu*'
	@$(BIN)/python -c '$(TEST_TOOLS)' > $@.partial
	$(OLDEST)/bin/python -m pip install --quiet --requirement $@.partial torch==$(OLDEST_TORCH_VERSION)
	pwd > "$$($(OLDEST)/bin/python -c 'import site; print(site.getsitepackages()[0])')/hvd_sparse.pth"
	@mv $@.partial $@

# The extra's requirements are read out, since asking pip for it would compile the op again.
LINT_TOOLS := import importlib.metadata as m; print(*(r.split(";")[0] \
	for r in m.requires("hvd_sparse") if r.endswith("\"lint\"")), sep="\n")

$(STAMPS)/lint: $(STAMPS)/venv pyproject.toml | $(STAMPS)/package
	@$(BIN)/python -c '$(LINT_TOOLS)' > $@.partial
	$(PIP) --requirement $@.partial
	@mv $@.partial $@
