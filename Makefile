# Each target installs what it needs first: see scripts/setup.sh.

TOOLCHAIN := $(CURDIR)/.toolchain
export PATH := $(TOOLCHAIN)/python/bin:$(TOOLCHAIN)/conda/bin:/usr/lib/llvm-22/bin:$(PATH)
# Many tests start Python, and without bytecode each start takes ten seconds to parse PyTorch.
export PYTHONDONTWRITEBYTECODE :=
export PYTHONPYCACHEPREFIX := $(TOOLCHAIN)/bytecode
SHELL := bash
.SHELLFLAGS := -o pipefail -ec
CONFIGURE = cmake -S . -G Ninja -DCMAKE_C_COMPILER=clang -DCMAKE_CXX_COMPILER=clang++ \
	-DCMAKE_PREFIX_PATH=$(TOOLCHAIN)/conda -DATTN_TOOLCHAIN_BIN=$(TOOLCHAIN)/conda/bin
CXX_FILES = $(shell find include lib tools test examples -name '*.cpp' -o -name '*.h' -o -name '*.c')
FUZZ_SECONDS ?= 600

.PHONY: build test-tools demo test test-gpu lint format docs wheel bench report fuzz

build:
	@scripts/setup.sh build
	@test -f build/build.ninja || $(CONFIGURE) -B build
	@cmake --build build

test-tools:
	@scripts/setup.sh test

demo: build
	@scripts/demo.sh

test: build test-tools
	lit -sv test
	python -m pytest -q -n auto --maxprocesses 12

test-gpu: build test-tools
	python -m pytest -q -n auto --maxprocesses 12 -m gpu

lint: build test-tools
	@clang-format --dry-run --Werror $(CXX_FILES)
	ruff check && ruff format --check
	mypy
	cmake --build build --target attn-gnu-ld
	run-clang-tidy -p build -quiet -hide-progress '$(CURDIR)/(lib|tools|test|examples|build/.*/Unity)/'

format: test-tools
	@clang-format -i $(CXX_FILES)
	ruff check --fix && ruff format

docs: build
	cp build/include/attn/docs/*.md docs/reference/

wheel: build test-tools
	scripts/wheel.sh

bench: build test-tools
	PYTHONPATH=python python -m bench

report: build test-tools
	@scripts/report.sh

fuzz:
	@scripts/setup.sh build
	$(CONFIGURE) -B build-fuzz -DATTN_FUZZERS=ON
	cmake --build build-fuzz --target fuzz-source fuzz-cubin fuzz-npy
	scripts/fuzz.sh $(FUZZ_SECONDS)
