# Every target but gpu-check and gpu-tune makes the environment that it needs, with uv if installed and pip if not.

# The JAX release under test. .ci/run also runs test-smoke on the newest that pyproject.toml allows.
JAX ?= 0.11.2
UV ?= $(shell command -v uv)
PYTHON ?= $(shell for name in python3 python3.12 python3.13 python3.14; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo $$name && break; done)
python = $(or $(PYTHON),$(error hybridlm needs Python 3.12 or newer. Install that or uv, or set PYTHON))
CUDA := $(if $(shell command -v nvidia-smi),cuda)
DEV := .venv-jax$(JAX)
comma := ,

# $(call install,ENVIRONMENT,ARGUMENTS)
ifneq ($(UV),)
create = $(UV) venv --quiet --allow-existing $(1)
install = $(UV) pip install --quiet --python $(1) $(2)
else
create = $(python) -m venv $(1)
install = $(1)/bin/python -m pip install --quiet $(2)
endif

# $(call protoc,FOLDER)
protoc = .venv-protoc/bin/python -m grpc_tools.protoc -I. --python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) \
	serving/proto/hybridlm.proto

.PHONY: demo test test-kernels test-smoke test-slow gpu-check gpu-tune lint stubs

demo: .venv/.installed
	.venv/bin/hybridlm demo

test: $(DEV)/.gpu-compiler
	$(DEV)/bin/pytest -n 2 --dist loadgroup --no-loadscope-reorder

test-kernels: $(DEV)/.installed
	$(DEV)/bin/pytest -n 2 tests/kernels

test-smoke: $(DEV)/.installed
	$(DEV)/bin/pytest -m "smoke and not slow" tests/kernels

test-slow: $(DEV)/.gpu-compiler .venv-clients/.installed
	$(DEV)/bin/pytest -m slow -s

# These two install nothing: they use the packages that PYTHON has. Flags go in ARGS, as in ARGS=--toy.
gpu-check:
	$(python) -m benchmarks.gpu.check $(ARGS)

gpu-tune:
	$(python) -m benchmarks.gpu.tune $(ARGS)

lint: $(DEV)/.installed .venv-protoc/.installed
	fresh=$$(mktemp -d) && $(call protoc,$$fresh) && for stub in $$fresh/serving/proto/*; do \
		diff -q $$stub serving/proto || { echo 'The stubs are out of date. Run `make stubs`.'; exit 1; }; done
	$(DEV)/bin/ruff check
	$(DEV)/bin/ruff format --check
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

stubs: .venv-protoc/.installed
	$(call protoc,.)

# Stubs refuse a grpcio or protobuf that is older than their generator, so it stays at the lowest that we allow.
.venv-protoc/.installed:
	$(call create,.venv-protoc)
	$(call install,.venv-protoc,grpcio-tools==1.81.1)
	touch $@

.venv-clients/.installed: tests/server/clients/requirements.txt
	$(call create,.venv-clients)
	$(call install,.venv-clients,-r $<)
	touch $@

.venv/.installed: pyproject.toml
	$(call create,.venv)
	$(call install,.venv,-e '.$(if $(CUDA),[cuda])')
	touch $@

$(DEV)/.installed: pyproject.toml
	$(call create,$(DEV))
	$(call install,$(DEV),-e '.[dev$(comma)gateway$(comma)ray$(if $(CUDA),$(comma)cuda)]' 'jax==$(JAX)')
	touch $@

# On Linux the tests compile for GPUs even where there is none, which takes JAX's CUDA plugin and ptxas.
$(DEV)/.gpu-compiler: $(DEV)/.installed
ifeq ($(shell uname -s),Linux)
	$(call install,$(DEV),--no-deps jax-cuda13-plugin==$(JAX) jax-cuda13-pjrt==$(JAX))
	$(call install,$(DEV),'nvidia-cuda-nvcc>=13.0$(comma)<14')
endif
	touch $@
