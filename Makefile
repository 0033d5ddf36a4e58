# Every target sets up .venv by itself. PYTHON names the interpreter to make it from.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
VISION := torchvision==0.28.0 timm # installed apart: tests/vision.py says why
CXX_SOURCES := $(wildcard structops/csrc/*/*.* structops/csrc/common/*/* tests/*/csrc/*/* tests/cuda/emulator/*)

# Test processes share the cores, so their idle threads must sleep rather than spin. NumPy's cannot.
SHARING := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1
# They free and allocate large tensors all the time, so malloc keeps up to 1 GB for the next.
SHARING += MALLOC_MMAP_THRESHOLD_=500000000 MALLOC_TRIM_THRESHOLD_=1000000000
# One more worker than there are cores, as tests often wait for a process or a build.
PARALLEL := --numprocesses $(shell expr $$(getconf _NPROCESSORS_ONLN) + 1) --maxprocesses 4 --dist worksteal

ifeq ($(shell command -v quarto),)
QUARTO_READY := .quarto-env/bin/quarto
QUARTO := micromamba run -p "$(CURDIR)/.quarto-env" quarto
else
QUARTO := quarto
endif

.PHONY: demo notebooks test test-full test-dist export lint check-export docs dist guides bench bench-cuda

demo: $(READY)
	@$(BIN)/python scripts/demo.py

# One run of the notebooks is both their test and the source of the site's pages.
# Several run at once, on a thread each.
notebooks: $(READY)
	$(SHARING) OMP_NUM_THREADS=1 $(BIN)/python scripts/render_pages.py

test: notebooks
	$(SHARING) $(BIN)/nbdev_test --path nbs/index.ipynb
	$(SHARING) $(BIN)/pytest -q $(PARALLEL)

# The huge tests run alone, as each needs most of the memory.
test-full: test
	$(SHARING) OMP_NUM_THREADS=1 $(BIN)/nbdev_test
	$(SHARING) $(BIN)/pytest -q $(PARALLEL) -m "full and not huge"
	$(BIN)/pytest -q -m huge

# After editing a notebook: format it, strip its outputs, and write the package and the README.
export: $(READY)
	$(BIN)/ruff check --select I --fix --quiet
	$(BIN)/ruff format --quiet
	$(BIN)/clang-format -i $(CXX_SOURCES)
	$(BIN)/nbdev_clean
	$(BIN)/nbdev_export
	$(BIN)/python scripts/render_pages.py --readme

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/mypy

check-export: $(READY)
	$(BIN)/python scripts/check_export.py

docs: notebooks $(QUARTO_READY)
	NOTEBOOKS_HAVE_RUN=1 QUARTO_PYTHON="$(CURDIR)/$(BIN)/python" $(QUARTO) render
	$(BIN)/python scripts/check_site.py _docs

# The sdist, the pure wheel that is built from it, and that wheel with the kernels of each machine.
MACHINES ?= x86_64 aarch64
dist: $(READY) $(if $(filter x86_64 aarch64,$(MACHINES)),.wheel-env/ready)
	rm -rf dist
	$(BIN)/python -m build --no-isolation
	for machine in $(MACHINES); do $(BIN)/python scripts/build_wheels.py $$machine || exit; done
	$(BIN)/twine check --strict dist/*

# Installs what is in dist/ beside several versions of torch, and checks it with no compiler.
test-dist: $(READY)
	$(BIN)/pytest -q -m dist

# Runs the guides at full size, one at a time, and saves what their pages show. Downloads two models.
guides: $(READY)
	$(BIN)/nbdev_test --path nbs/guides --flags slow --n_workers 0 --do_print

# Measures the figures that the docs show.
bench: $(READY)
	$(BIN)/structops bench --device cpu --threads 2 --json nbs/benchmarks.json
	$(BIN)/structops sweep --device cpu --points 18 --json nbs/sweep.json
	$(BIN)/structops sweep --device cpu --points 3 --compile --json nbs/sweep_compiled.json
	$(BIN)/python scripts/render_pages.py --readme

bench-cuda: $(READY)
	$(BIN)/structops bench --device cuda --json nbs/benchmarks_cuda.json

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --requirement requirements-dev.txt
	$(BIN)/python -m pip install --no-deps --upgrade --target .venv/vision $(VISION)
	touch $@

.quarto-env/bin/quarto:
	@command -v micromamba >/dev/null || { echo "make docs needs quarto or micromamba on the PATH"; exit 1; }
	micromamba create --yes --quiet --prefix "$(CURDIR)/.quarto-env" --channel conda-forge quarto=1.9.38

# For the wheels: compilers for both machines, the old C and C++ libraries, nvcc, and an emulator.
CONDA := micromamba create --yes --quiet --channel conda-forge --prefix
.wheel-env/ready:
	$(CONDA) "$(CURDIR)/.wheel-env/gcc" gxx_impl_linux-64=14.3 gxx_impl_linux-aarch64=14.3 \
	  sysroot_linux-64=2.28 sysroot_linux-aarch64=2.28 cuda-nvcc-impl=12.9 qemu-execve-aarch64
	$(CONDA) "$(CURDIR)/.wheel-env/gcc8" libstdcxx-devel_linux-64=8.5 libstdcxx-devel_linux-aarch64=8.5
	$(CONDA) "$(CURDIR)/.wheel-env/arm" --platform linux-aarch64 python=3.11 libstdcxx
	touch $@
