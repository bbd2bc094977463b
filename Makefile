# Every target sets up what it needs. The toolchain and the compiler cache live
# in the user's cache folder.

CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/gemmd
ENV := $(CACHE)/env-$(shell sha256sum environment.yml | cut -c1-12)
BUILD ?= build
TARGETS ?= all
JOBS ?= $(shell nproc)

export PATH := $(ENV)/bin:$(PATH)
export CCACHE_DIR ?= $(CACHE)/ccache
export CCACHE_BASEDIR := $(CURDIR)

BINUTILS := $(ENV)/bin/x86_64-conda-linux-gnu-
NINJA := $(ENV)/bin/ninja -C $(BUILD) -j $(JOBS)
SOURCES = $(shell git ls-files --cached --others --exclude-standard '*.cc' '*.h' '*.cu' '*.cuh')
# What `demo` and `serve` run. Without a GPU's driver they need not compile the kernels.
SERVER ?= $(if $(wildcard /dev/nvidiactl /dev/dxg),gemmd,gemmd-cpu)
# Release 0.1.0, which test-compatibility holds every later commit to.
RELEASE := bebc7f07b219df089a22fb895c0ac1f6e1f75179

.PHONY: help demo serve build test test-dist test-compatibility lint format dist runtime gpu-kit shell clean
.NOTPARALLEL:
.SILENT:

help: ## List the targets
	sed -n 's/^\([a-z-]*\):.*## /\1\t/p' $(MAKEFILE_LIST) | expand -t 20

demo: $(BUILD)/build.ninja ## Start a server, run checked products through it, stop it
	$(NINJA) $(SERVER) gemmd-demo
	scripts/with-server $(BUILD)/bin/$(SERVER) $(BUILD)/bin/gemmd-demo

serve: $(BUILD)/build.ninja ## Run a server; pass flags in ARGS
	$(NINJA) $(SERVER) gemmctl
	$(BUILD)/bin/$(SERVER) $(ARGS)

build: $(BUILD)/build.ninja ## Build everything, or TARGETS, into build/bin and build/lib
	$(NINJA) $(TARGETS)

test: build ## Run the tests; those that need a GPU are skipped without one
	$(ENV)/bin/ctest --test-dir $(BUILD) --output-on-failure --parallel $(JOBS) $(ARGS)

lint: $(BUILD)/build.ninja ## Check formatting, C++ and the API
	$(ENV)/bin/clang-format --dry-run --Werror $(SOURCES)
	$(ENV)/bin/buf lint proto
	$(ENV)/bin/buf format --diff --exit-code proto
	$(NINJA) -k 0 tidy

format: $(ENV)/.ready ## Reformat the sources
	$(ENV)/bin/clang-format -i $(SOURCES)
	$(ENV)/bin/buf format --write proto

dist: $(BUILD)/build.ninja ## dist/gemmd.tar.gz: server, clients, headers and CMake package
	$(NINJA) gemmd gemmctl gemmd_blas
	scripts/package $(BUILD) $(ENV) gemmd

runtime: $(BUILD)/build.ninja ## build/package/runtime: what the container image holds
	$(NINJA) gemmd gemmctl gemmd_blas
	scripts/package $(BUILD) $(ENV) runtime

test-dist: dist ## Use dist/gemmd.tar.gz and the wheels from outside the checkout
	tests/dist/run $(ENV)

test-compatibility: dist ## Check that programs written for release 0.1.0 still work
	tests/compatibility/run $(RELEASE) $(BUILD) $(ENV) $(PYTHON)

gpu-kit: build ## dist/gpu-kit.tar.gz: tests and benchmarks for a GPU host with CUDA 13
	scripts/package $(BUILD) $(ENV) gpu-kit

shell: $(ENV)/.ready ## A shell with the toolchain (grpcurl, buf, ...) on its PATH
	$${SHELL:-bash}

clean: ## Remove what was built
	rm -rf $(BUILD) dist

$(ENV)/.ready:
	scripts/setup-env environment.yml $(ENV)

$(BUILD)/build.ninja: $(ENV)/.ready
	$(ENV)/bin/cmake --fresh -S . -B $(BUILD) -G Ninja --log-level=WARNING \
	  -DCMAKE_PREFIX_PATH=$(ENV) -DCMAKE_MAKE_PROGRAM=$(ENV)/bin/ninja \
	  -DCMAKE_C_COMPILER=$(ENV)/bin/gcc -DCMAKE_CXX_COMPILER=$(ENV)/bin/g++ \
	  -DCMAKE_CUDA_COMPILER=$(ENV)/bin/nvcc -DCMAKE_CUDA_HOST_COMPILER=$(ENV)/bin/g++ \
	  -DCMAKE_AR=$(BINUTILS)ar -DCMAKE_RANLIB=$(BINUTILS)ranlib \
	  -DCMAKE_CXX_COMPILER_LAUNCHER=$(ENV)/bin/ccache \
	  -DCMAKE_CUDA_COMPILER_LAUNCHER=$(ENV)/bin/ccache \
	  -DCMAKE_COMPILE_WARNING_AS_ERROR=ON $(CMAKE_ARGS)

include client/python/python.mk
include deploy/deploy.mk
include deploy/release.mk
include tests/checks.mk
