# Needs Python 3.11 or later, make and a C compiler. Each target sets up what it needs.

PYTHON ?= python3
VLLM ?= 0.35.0

COMMA := ,
UV := .venv-tools/bin/uv
export UV_HTTP_TIMEOUT ?= 300
unexport PYTHONDONTWRITEBYTECODE

# vLLM holds transformers back, and transformers holds tokenizers back: hence three environments.
MAIN := .venv
NEWEST := .venv-transformers
BARE := .venv-tokenizers1
OTHER := .venv-vllm-$(VLLM)
CORE := $(shell find gen_plugins -name '*.pyx' -o -name '*.pxd' -o -name '*.h')
CORE_TESTS := tests/trie tests/catalog tests/beam tests/patterns tests/text tests/cli tests/test_fuzz.py

.PHONY: demo test quick lint test-main test-transformers test-tokenizers test-vllm test-gpu
.PHONY: bench bench-gpu fuzz

demo: $(NEWEST)/.ready
	$(NEWEST)/bin/python examples/demo.py

test: test-tokenizers test-transformers test-main

quick: $(MAIN)/.ready
	$(MAIN)/bin/pytest -q -m 'not engine' -n 2 --ignore tests/gpu

lint: $(MAIN)/.ready
	$(MAIN)/bin/ruff check
	$(MAIN)/bin/ruff format --check
	$(MAIN)/bin/mypy
	$(MAIN)/bin/lint-imports

test-main: $(MAIN)/.ready
	$(MAIN)/bin/pytest -q -n 2 --durations=10

test-transformers: $(NEWEST)/.ready
	$(NEWEST)/bin/pytest -q -n 2 tests/hf

test-tokenizers: $(BARE)/.ready
	$(BARE)/bin/pytest -q -n 2 -m 'not engine' $(CORE_TESTS)

# The vLLM tests on another release: make test-vllm VLLM=0.34.0
test-vllm: $(OTHER)/.ready
	$(OTHER)/bin/pytest -q -n 2 tests/vllm

# These two use $(PYTHON) as it is, with its own torch, Triton and transformers. Nothing is fetched.
test-gpu:
	GEN_PLUGINS_TEST_GPU=1 $(PYTHON) -m unittest -v tests.gpu.test_cuda

bench-gpu:
	$(PYTHON) -m benchmarks.gpu

bench: $(MAIN)/.ready $(BARE)/.ready
	$(UV) pip install -q -p $(MAIN) --group bench
	$(MAIN)/bin/python -m benchmarks.report $(ONLY)

SECONDS_EACH ?= 60
fuzz: $(MAIN)/.ready
	$(MAIN)/bin/python -m fuzz.sanitized $(SECONDS_EACH)

$(UV):
	$(PYTHON) -m venv .venv-tools
	.venv-tools/bin/pip install -q uv

# $(call install,ENVIRONMENT,REQUIREMENTS). The last three packages are wanted for their data alone.
define install
	$(UV) venv -q --allow-existing -p $(PYTHON) $(1)
	$(UV) pip install -q -p $(1) --reinstall-package gen-plugins --group test $(2)
	$(UV) pip install -q -p $(1) --no-deps dashscope llama-models mistral-common
	touch $@
endef

$(MAIN)/.ready: pyproject.toml $(CORE) | $(UV)
	$(call install,$(MAIN),--group lint --group examples --group test-engines -e '.[vllm]' vllm==0.35.0)

$(OTHER)/.ready: pyproject.toml $(CORE) | $(UV)
	$(call install,$(OTHER),--group test-engines -e '.[vllm]' vllm==$(VLLM))

# The torch that vLLM pins, so that it is downloaded once.
$(NEWEST)/.ready: pyproject.toml $(CORE) | $(UV)
	$(call install,$(NEWEST),--group test-engines -e '.[transformers$(COMMA)xgrammar]' --upgrade-package transformers torch==2.14.0)

$(BARE)/.ready: pyproject.toml $(CORE) | $(UV)
	$(call install,$(BARE),-e . 'tokenizers>=1')
