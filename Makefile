# `make demo` and `make test` install whatever they need. CMAKE_ARGS goes to CMake, e.g. -DNYBBLE_CUDA=OFF.
SHELL := bash
export CMAKE_ARGS

# ccache lets the Python package's build reuse what the native build compiled, if both call the compiler by one name.
export CXX
CCACHE = $(if $(shell command -v ccache),-DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_CUDA_COMPILER_LAUNCHER=ccache)
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France? Tell me a little about it.

.PHONY: build demo test lint format venv configure system-packages

build: configure
	cmake --build build --target nybble_cli

demo: build venv
	rm -rf build/demo-model
	.venv/bin/nybble quantize $(MODEL) build/demo-model --format nvfp4
	.venv/bin/nybble generate build/demo-model "$(PROMPT)"

test: build venv
	cmake --build build
	ctest --test-dir build --output-on-failure --no-tests=error
	.venv/bin/pytest

lint: configure venv
	scripts/lint

format: venv
	scripts/lint --fix

venv: system-packages
	scripts/make-venv
	CMAKE_ARGS="$(CCACHE) $$CMAKE_ARGS" .venv/bin/python -m pip install --quiet --no-build-isolation --no-deps \
	  --config-settings=build-dir=build/python --editable .

configure: system-packages
	cmake -S . -B build -G Ninja -DNYBBLE_TESTS=ON $(CCACHE) $(CMAKE_ARGS)

system-packages:
	@scripts/install-packages
