# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA_SOURCES := $(abspath $(VENV)/cuda-sources)

.PHONY: demo test test-cuda12 test-pythons test-aarch64 lint docs package bench stubs pictures torch clean

demo: $(VENV)/.has-core
	$(BIN)/treadle demo

test: $(VENV)/.has-dev torch
	rm -rf $(CUDA_SOURCES)
	KEEP_CUDA_SOURCES=$(CUDA_SOURCES) $(BIN)/python -m pytest -n auto -q

# The oldest NVRTC that Treadle supports, and the bindings for CUDA 12, in a folder of their own. Run `make test` first.
CUDA12_TESTS := hardware_limits other_libraries runtime
test-cuda12: $(VENV)/.has-dev $(VENV)/cuda12/.installed
	PYTHONPATH=$(abspath $(VENV)/cuda12) $(BIN)/python -c 'import treadle as wp; assert wp.get_cuda_toolkit_version() == (12, 6)'
	PYTHONPATH=$(abspath $(VENV)/cuda12) $(BIN)/python -m pytest -n auto -q $(CUDA12_TESTS:%=tests/_core/cuda/test_%.py)
	PYTHONPATH=$(abspath $(VENV)/cuda12) $(BIN)/python tools/recompile_cuda.py $(CUDA_SOURCES)

$(VENV)/cuda12/.installed: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --target $(@D) 'cuda-bindings==12.9.*' 'nvidia-cuda-nvrtc-cu12==12.6.77'
	touch $@

# These need micromamba, mamba or conda. See tools/check_ports.py.
PYTEST_FLAGS ?= -n auto
test-pythons: | $(BIN)/python
	$(BIN)/python tools/check_ports.py --folder $(VENV)/ports $(PYTEST_FLAGS)

test-aarch64: | $(BIN)/python
	$(BIN)/python tools/check_ports.py --folder $(VENV)/ports --port aarch64 --every=30 $(PYTEST_FLAGS)

lint: $(VENV)/.has-dev torch
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build --strict --quiet

package: | $(BIN)/python
	$(BIN)/python tools/check_package.py

bench: $(VENV)/.has-bench torch
	$(BIN)/python benchmarks/run.py
	$(BIN)/python benchmarks/run.py core --on treadle,export
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/derivatives.py
	$(BIN)/python benchmarks/debugging.py
	$(BIN)/python benchmarks/examples.py
	$(BIN)/python benchmarks/simulators.py
	$(BIN)/python benchmarks/gpu.py

stubs: $(VENV)/.has-dev
	$(BIN)/python tools/describe_builtins.py

pictures: $(VENV)/.has-dev
	$(BIN)/python tools/draw_pictures.py

# PyPI's PyTorch for Linux is a CUDA build of several GB, with its own versions of NVIDIA's packages.
torch: $(VENV)/.has-dev
	@$(BIN)/python -m pip show --quiet torch 2>/dev/null || $(BIN)/python -m pip install --quiet torch==2.13.0+cpu \
		|| echo "PyTorch's CPU build was not found, so its tests will be skipped. See CONTRIBUTING.md."

clean:
	rm -rf $(VENV) build dist site src/*.egg-info .*_cache

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Treadle needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	$(BIN)/python -m compileall -q src
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	$(BIN)/python -m compileall -q src
	touch $@
