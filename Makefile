# `make demo` and `make test` install whatever they need. CMAKE_ARGS goes to CMake, e.g. -DNYBBLE_CUDA=OFF.
SHELL := bash
export CXX

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France? Tell me a little about it.

# A checkout builds kernels only for the GPUs that are here. With none, they are compiled for Hopper, except for the demo.
GPUS = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -xE '[0-9]+\.[0-9]' | tr -d . | sort -u)
ARCHITECTURES = $(shell printf '%s-real\n' $(or $(GPUS),90) | paste -sd ';')
CUDA = $(if $(or $(CUDACXX),$(shell command -v nvcc)),ON,OFF)
demo: CUDA := $(if $(GPUS),$(CUDA),OFF)
CCACHE = $(if $(shell command -v ccache),-DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_CUDA_COMPILER_LAUNCHER=ccache)

.PHONY: build demo test lint format venv configure system-packages

build: configure
	cmake --build build --target nybble_cli

demo: build venv
	.venv/bin/nybble quantize $(MODEL) build/demo-model --format nvfp4 --overwrite
	.venv/bin/nybble generate build/demo-model "$(PROMPT)"

test: venv
	cmake --build build
	scripts/run-tests

lint: venv
	scripts/lint

format: venv
	scripts/lint --fix

# pip builds in the same tree, so it only adds the binding.
venv: configure
	scripts/make-venv
	CMAKE_ARGS= .venv/bin/python -m pip install --quiet --no-build-isolation --no-deps --config-settings=build-dir=build --editable .

configure: system-packages
	cmake -S . -B build -G Ninja -DNYBBLE_TESTS=ON -DNYBBLE_CUDA=$(CUDA) -DCMAKE_CUDA_ARCHITECTURES='$(ARCHITECTURES)' \
	  --no-warn-unused-cli $(CCACHE) $(CMAKE_ARGS)

system-packages:
	@scripts/install-packages
