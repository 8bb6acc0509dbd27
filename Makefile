# `make demo` and `make test` set everything up on a fresh machine. See docs/development.md.

PYTHON ?= python3
BIN := .venv/bin
LOCK := requirements.lock
INSTALL_UNLOCKED := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
INSTALL := $(INSTALL_UNLOCKED) --constraints $(LOCK)
SOURCES = $(shell git ls-files --cached --others --exclude-standard '*.h' '*.c' '*.cpp' '*.cuh' '*.cu')

# Debian's and Ubuntu's names. GCC 16 and CMake 4.4 must be installed already.
PACKAGES := ninja-build ccache pkg-config python3-dev python3-venv nlohmann-json3-dev \
            libcli11-dev libvips-dev libyaml-dev fontconfig fonts-dejavu-core fonts-wqy-microhei \
            libgtest-dev libgmock-dev
LLVM := 22
INSTRUCTION_SETS = DEFAULT;AVX2;AVX512
CUDA = AUTO

export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell getconf _NPROCESSORS_ONLN)
export CCACHE_BASEDIR := $(CURDIR)
# httpcore2 2.19 overflows on a very large timeout, so it is capped at a day.
ifeq ($(shell test "$${HF_HUB_ETAG_TIMEOUT:-0}" -gt 86400 && echo too-large),too-large)
export HF_HUB_ETAG_TIMEOUT := 86400
endif

SAMPLE_DIRECTORY = $(shell $(BIN)/python -c 'import skimage; print(skimage.data_dir)')
IMAGES ?= $(addprefix $(SAMPLE_DIRECTORY)/,astronaut.png camera.png chelsea.png coffee.png rocket.jpg)
# The original DETR gives high scores to false positives too.
THRESHOLD = $(if $(filter facebook/detr-%,$(MODEL)),--threshold 0.9)

.PHONY: demo test test-arm test-arm-short build-arm ctest pytest sweep floors build lint lint-arm bench sanitize fuzz gpu-check gpu-bundle format latest lock system-packages

# The demo builds only what this machine can run.
demo: INSTRUCTION_SETS = $(shell $(BIN)/python -c 'import torch; print(torch.backends.cpu.get_cpu_capability())')
demo: CUDA = $(shell nvidia-smi -L >/dev/null 2>&1 && echo AUTO || echo OFF)
demo: build .venv/demo.installed $(if $(MODEL),.venv/$(if $(filter %.onnx,$(MODEL)),onnx,transformers).installed)
	$(if $(MODEL),$(BIN)/nopad convert '$(MODEL)' --output out/demo.safetensors)
	$(BIN)/nopad-detect $(if $(MODEL),--model out/demo.safetensors) $(THRESHOLD) \
	    --json out/demo/detections.json --draw out/demo $(IMAGES)
	@echo "The annotated images are in out/demo."

test: NOPAD_TESTS := ON
test: build .venv/test.installed .venv/transformers.installed .venv/demo.installed
	scripts/install-packages chromium
	@$(MAKE) --no-print-directory --jobs 2 --keep-going ctest pytest

ctest:
	ctest --test-dir build --output-on-failure

# The processes share the cores, so idle threads must not spin. Huge pages save page faults.
pytest:
	OMP_WAIT_POLICY=passive THP_MEM_ALLOC_ENABLE=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

ARM_ROOT := $(CURDIR)/build/arm/root
ARM_CPUS := cortex-a76 max
ARM_TESTS := $(ARM_CPUS:%=test-on-%)
.PHONY: $(ARM_TESTS)

test-arm: NOPAD_TESTS := ON
test-arm: build build-arm .venv/test.installed .venv/demo.installed
	scripts/install-packages llvm-$(LLVM)
	@$(MAKE) --no-print-directory --jobs 2 --keep-going $(ARM_TESTS)
	$(BIN)/pytest --numprocesses 2 -m arm tests/arm
	$(BIN)/python benchmarks/arm_loops.py --llvm $(LLVM)

test-arm-short: build-arm
	@GTEST_FILTER='-DetectorTest.Concurrent*' $(MAKE) --no-print-directory --jobs 2 --keep-going $(ARM_TESTS)

$(ARM_TESTS): test-on-%:
	NOPAD_TEST_SEEDS=2 OMP_WAIT_POLICY=passive qemu-aarch64 -L $(ARM_ROOT) -cpu $* build/arm/tests/cpp_test --gtest_brief=1

build-arm: build/arm/root.installed
	cmake --preset arm
	cmake --build build/arm

# Debian's cross compiler is too old, so this takes conda-forge's.
build/arm/compiler.installed:
	@command -v micromamba >/dev/null || { echo "The Arm build needs micromamba: see docs/arm.md." >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/build/arm/compiler --override-channels --channel conda-forge \
	    gxx_impl_linux-aarch64=15
	@touch $@

build/arm/root.installed: scripts/arm-root .venv/build.installed build/arm/compiler.installed
	scripts/install-packages qemu-user
	scripts/arm-root $(ARM_ROOT) libc6-dev libgmock-dev nlohmann-json3-dev libcli11-dev libvips-dev libyaml-dev
	cp --remove-destination build/arm/compiler/lib/gcc/aarch64-*/*/libstdc++.so.6 $(ARM_ROOT)/usr/lib/aarch64-linux-gnu
	cp --remove-destination build/arm/compiler/lib/gcc/aarch64-*/*/libgcc_s.so.1 $(ARM_ROOT)/lib/aarch64-linux-gnu
	@touch $@

sweep: build .venv/test.installed
	OMP_WAIT_POLICY=passive THP_MEM_ALLOC_ENABLE=1 $(BIN)/pytest --numprocesses 2 -m sweep

# Runs the tests $(2) with the minimum versions that pyproject.toml allows, including the extra $(1).
# torch and torchvision are excluded, since a build is tied to its torch version.
define test-floors
	rm -rf build/floors/$(1)
	printf 'torch\ntorchvision\n' | $(INSTALL_UNLOCKED) --excludes - --target build/floors/$(1) \
	    --resolution lowest-direct --only-binary :all: --requirements build/static/pyproject.toml --extra $(1)
	PYTHONPATH=$(CURDIR)/build/floors/$(1) OMP_WAIT_POLICY=passive PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	    $(BIN)/pytest -p xdist --numprocesses 2 --dist loadfile $(2:%=tests/%.py)
endef

# transformers needs later versions of some packages than nopad does, so it is tested separately.
floors: NOPAD_TESTS := ON
floors: build .venv/test.installed .venv/transformers.installed .venv/demo.installed
	$(call test-floors,video,detection/test_model_file $(addprefix commands/test_, \
	    batches detect evaluation images label_formats labels report streams train_and_evaluate video_*))
	$(call test-floors,onnx,$(addprefix onnx_files/test_,network rejections yolo))
	$(call test-floors,transformers,detection/test_any_network detection/test_queries \
	    $(addprefix commands/test_,released_formats runs transformers))

build: .venv/build.installed .venv/runtime.installed
	$(BIN)/python -m pip install --quiet --no-build-isolation --no-deps --editable . -C build-dir=build \
	    -C cmake.define.NOPAD_TESTS=$(or $(NOPAD_TESTS),OFF) -C cmake.define.NOPAD_CUDA=$(CUDA) \
	    -C cmake.define.NOPAD_BENCHMARKS=$(or $(NOPAD_BENCHMARKS),OFF) \
	    -C 'cmake.define.NOPAD_INSTRUCTION_SETS=$(INSTRUCTION_SETS)'

# Checks the sources that contain Arm-specific code.
lint-arm: build-arm
	scripts/install-packages clang-tidy-$(LLVM)
	scripts/tidy build/arm $(LLVM) -extra-arg=-Wno-ignored-optimization-argument 'layers/conv/.*cpu.cpp'

lint: NOPAD_TESTS := ON
lint: build .venv/lint.installed
	scripts/install-packages clang-format-$(LLVM) clang-tidy-$(LLVM) libomp-$(LLVM)-dev
	@clang-format-$(LLVM) --dry-run --Werror $(SOURCES)
	@! grep -nE 'at::native|ATen/native' $(SOURCES)
	cmake --build build --target all_verify_interface_header_sets
	scripts/tidy build $(LLVM)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/pybind11-stubgen nopad._C --output-dir python --exit-code
	sed -i -E 's/(arg[0-9]+: str)\b/\1 | bytes/g' python/nopad/_C.pyi  # std::string accepts both
	$(BIN)/mypy

bench: NOPAD_TESTS := ON
bench: NOPAD_BENCHMARKS := ON
bench: build .venv/test.installed .venv/bench.installed .venv/transformers.installed .venv/demo.installed
	THP_MEM_ALLOC_ENABLE=1 $(BIN)/python benchmarks/operators.py
	$(BIN)/python benchmarks/scaling.py
	THP_MEM_ALLOC_ENABLE=1 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000 $(BIN)/python benchmarks/layers.py
	$(BIN)/python benchmarks/models.py
	$(BIN)/python benchmarks/runtimes.py
	$(BIN)/python benchmarks/small_models.py --chart out/speed.svg
	$(BIN)/python benchmarks/small_memory.py
	$(BIN)/python benchmarks/interfaces.py
	$(BIN)/python benchmarks/precision.py
	THP_MEM_ALLOC_ENABLE=1 $(BIN)/python benchmarks/attention.py
	THP_MEM_ALLOC_ENABLE=1 $(BIN)/python benchmarks/transformer_detectors.py
	$(if $(NOPAD_DATA),$(BIN)/python benchmarks/yolo_accuracy.py)
	$(if $(NOPAD_DATA),$(BIN)/python benchmarks/int8.py)
	$(BIN)/python benchmarks/service.py
	$(BIN)/python benchmarks/large_inputs.py
	build/on-mock-gpu benchmarks/launches.py

sanitize: build .venv/test.installed
	scripts/sanitize $(LLVM) address thread

fuzz: .venv/build.installed
	scripts/sanitize $(LLVM) fuzz

# Uses the system's Python and torch, and downloads nothing.
gpu-check:
	$(PYTHON) scripts/gpu-check $(if $(STEPS),build $(STEPS))

gpu-bundle: | $(BIN)/uv system-packages
	$(BIN)/python scripts/gpu-bundle $(PYTHON_THERE:%=--python %) $(TORCH_THERE:%=--torch %) \
	    $(CUDA_ARCHITECTURES:%=--cuda-architectures '%') $(MOST_MIB:%=--max-mib %) \
	    --with $(WITH) --without $(WITHOUT)

format: .venv/lint.installed
	@clang-format-$(LLVM) -i $(SOURCES)
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format --quiet

# Tests the newest release of every package. Commit the new lock file if that passes.
latest:
	$(MAKE) lock UPGRADE=--upgrade
	$(MAKE) test lint

# Adds to the lock file what pyproject.toml newly requires, and keeps the other versions.
lock: | $(BIN)/uv
	$(BIN)/python scripts/lock-requirements $(LOCK) $(UPGRADE)

system-packages:
	@scripts/install-packages $(PACKAGES)

$(BIN)/uv: | system-packages
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint $(LOCK) uv

.venv/test.installed: .venv/references.installed
.venv/bench.installed: .venv/bench-references.installed
.venv/references.installed .venv/bench-references.installed: private INSTALL += --no-deps

# uv would build the project to read its dependencies, since one of them is dynamic.
build/static/pyproject.toml: pyproject.toml
	@mkdir -p $(@D)
	@sed '/^dynamic =/d' $< > $@

.venv/runtime.installed: build/static/pyproject.toml $(LOCK) | $(BIN)/uv
	$(INSTALL) --requirements $<
	@touch $@

.venv/%.installed: pyproject.toml $(LOCK) | $(BIN)/uv system-packages
	$(INSTALL) --group $*
	@touch $@
