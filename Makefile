# Each target sets up .venv first. On a machine with an NVIDIA driver that includes JAX for CUDA.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
                  | grep -m1 -o '^[0-9]*')
# CUDA 13 needs driver 580.
JAX := $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo 'jax[cuda13]' || echo 'jax[cuda12]'),jax)
KERNELS := $(shell find ffi jax_ops/include -type f)
NATIVE := $(filter-out %.txt,$(KERNELS)) \
          $(shell find tests examples -name "*.cc" -o -name "*.cu" -o -name "*.h" | grep -v /build/)
# Without a driver nothing could run the kernels, which take minutes to build.
JAX_OPS_CUDA ?= $(if $(DRIVER)$(CUDAARCHS),AUTO,OFF)
# Racecheck needs a build whose signals it can follow.
export JAX_OPS_RACECHECK := $(filter sanitize,$(MAKECMDGOALS))
WHEEL_ARCHITECTURES := 75-real;80-real;90-real;100-real;120
# Python 3.11 needs a wheel of its own. That of 3.12 also serves every later one.
WHEEL_PYTHONS ?= python3.11 python3.12
PIP := $(BIN)/pip --disable-pip-version-check
# The install writes no bytecode, since most modules are never imported. If an import may not write
# it either, every process compiles JAX's source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test sanitize bench docs lint format install wheel

demo: install
	$(BIN)/python examples/digits.py $(ARGS)

test: install
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

sanitize: install
	PYTHON=$(BIN)/python tests/sanitize.sh $(ARGS)

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

docs: install
	$(BIN)/python -m benchmarks report
	$(BIN)/python -m mkdocs build --strict

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: install
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

# The name holds the settings, so that a change of one builds again.
INSTALLED := $(VENV)/installed-$(firstword \
  $(shell echo '$(JAX_OPS_CUDA) $(CUDAARCHS) / $(sort $(JAX_OPS_OPS)) / $(JAX_OPS_RACECHECK)' | cksum))
install: $(INSTALLED)

# pip shows the compiler's progress only with --verbose.
$(INSTALLED): pyproject.toml CMakeLists.txt $(wildcard build_backend/*.py) $(KERNELS) | $(BIN)/pip
	rm -f $(VENV)/installed*
	JAX_OPS_CUDA=$(JAX_OPS_CUDA) $(PIP) install --verbose --no-compile --editable '.[dev]' '$(JAX)'
	touch $@

# The wheels share a build folder, so that the kernels are compiled once. One pip runs under each
# Python, so it has to be as new as they are.
wheel: | $(BIN)/pip
	$(PIP) install --quiet --upgrade pip auditwheel patchelf
	rm -rf build/wheel dist/*.whl
	for python in $(WHEEL_PYTHONS); do \
	  JAX_OPS_CUDA=ON JAX_OPS_OPS= CUDAARCHS='$(WHEEL_ARCHITECTURES)' \
	    $(PIP) --python "$$(command -v $$python || echo $$python)" wheel --verbose --no-deps \
	    --wheel-dir build/wheel --config-settings build-dir=build/wheel/cmake . || exit; \
	done
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl
	for wheel in dist/*.whl; do $(BIN)/auditwheel show $$wheel || exit; done

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
