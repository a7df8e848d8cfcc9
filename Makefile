# Each target makes its own environment in $(VENV). `make test VENV=` uses $(PYTHON) as it is instead.
PYTHON ?= python3
VENV ?= .venv-dev
# Arguments for pytest, such as ARGS="tests/ops -x", or for `make publish`.
ARGS ?=

ifeq ($(VENV),)
RUN := $(PYTHON)
else
RUN := $(abspath $(VENV))/bin/python
RUNTIME := $(VENV)/.runtime-installed
DEV := $(VENV)/.dev-installed
# Packages are installed without bytecode, so every process would otherwise compile PyTorch's sources again.
unexport PYTHONDONTWRITEBYTECODE
endif
# Ordered by their number of tests, the slowest files would start last.
PYTEST := OMP_NUM_THREADS=1 "$(RUN)" -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
CLANG_FORMAT := "$(RUN)" -c 'import clang_format; clang_format.clang_format()'
CUDA_SOURCES = $(shell find sieveops tests -name '*.cu' -o -name '*.cuh' -o -name '*.h' -o -name '*.cpp')

.PHONY: demo test test-chips test-nvrtc test-simulator test-full test-ascend test-engines test-install test-nemo test-oldest-transformers lint format pins publish clean

demo: $(RUNTIME)
	"$(RUN)" -m sieveops demo

test: $(DEV)
	$(PYTEST) $(ARGS)

test-chips: $(DEV)
	$(PYTEST) --dist load -m chips -k "not (sm103 or sm120 or gfx950)" tests/backends/triton/gate $(ARGS)

test-full: $(DEV) test-simulator test-engines test-install test-nemo test-oldest-transformers
	$(PYTEST) -m "" $(ARGS)
	ci/engine-vllm "$(RUN)" -n 2 -m slow
	PYTHON="$(PYTHON)" ci/ascend --full
	ci/test-nvrtc "$(RUN)" --full

# torch_npu cannot share an environment with the other tests, so this makes .venv-ascend whatever VENV is.
test-ascend:
	PYTHON="$(PYTHON)" ci/ascend

test-nvrtc: $(DEV)
	ci/test-nvrtc "$(RUN)"

test-simulator: $(DEV)
	OMP_NUM_THREADS=1 "$(RUN)" -m tests.backends.cuda.simulator --sms 16 \
	    conformance --device cpu --backend cuda_sm90 --small

test-engines: $(DEV)
	ci/engine-vllm "$(RUN)" -n 2
	ci/engine-sglang "$(RUN)"

test-install: $(DEV)
	ci/test-install "$(RUN)"

test-nemo: $(DEV)
	ci/test-nemo "$(RUN)"

test-oldest-transformers: $(DEV)
	ci/test-oldest-transformers "$(RUN)"

lint: $(DEV)
	"$(RUN)" -m ruff check
	"$(RUN)" -m ruff format --check
	$(CLANG_FORMAT) --dry-run --Werror $(CUDA_SOURCES)
	"$(RUN)" -m mypy

format: $(DEV)
	"$(RUN)" -m ruff format
	$(CLANG_FORMAT) -i $(CUDA_SOURCES)

# Rewrites the pinned choices of backend, and the tables in docs/support.md, from the backends' predicates.
pins: $(DEV)
	PYTHONPATH=. "$(RUN)" tests/dispatch/test_pins.py

# Stores the H100 results given in ARGS, if any, and generates the docs' figures from them: see docs/benchmarks.md.
publish: $(DEV)
	"$(RUN)" -m ci.publish $(ARGS)

clean:
	rm -rf .venv-dev .venv-ascend .venv-sglang .venv-vllm build dist sieveops.egg-info .mypy_cache .pytest_cache .ruff_cache

ifneq ($(VENV),)
# All that the demo needs: PyTorch's GPU builds bring Triton and the CUDA bindings, a gigabyte that a CPU has no use for.
$(RUNTIME): constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "sieveops needs Python 3.11 or later: set PYTHON")'
	test -x "$(RUN)" || $(PYTHON) -m venv "$(VENV)"
	"$(RUN)" -m pip install --quiet --no-compile -c constraints.txt torch numpy pluggy
	touch $@

$(DEV): $(RUNTIME) pyproject.toml
	"$(RUN)" -m pip install --quiet --no-compile -c constraints.txt -e ".[dev]"
	touch $@
endif
