# Needs Python 3.11 or later, make and a C compiler. Each target sets up what it needs.

PYTHON ?= python3
VLLM ?= 0.36.0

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
QUICK_CORE := tests/beam tests/runtime tests/trie tests/vllm/catalogs tests/kernels/test_ranking.py
QUICK_HF := $(addprefix tests/hf/test_,runners.py search.py beam_search.py processor.py)

.PHONY: demo test quick lint test-main test-transformers test-tokenizers test-vllm test-gpu
.PHONY: test-vllm-newest docs bench bench-gpu gpu-wheels gpu-ready fuzz

demo: $(NEWEST)/.ready
	$(NEWEST)/bin/python examples/demo.py

test: test-tokenizers test-transformers test-main

# With no vLLM: the core, and transformers on tiny models.
quick: $(NEWEST)/.ready
	$(NEWEST)/bin/pytest -q -n 2 -m 'not engine' $(QUICK_CORE)
	$(NEWEST)/bin/pytest -q -n 2 -k 'not (smollm or distilgpt2 or t5 or tuning or LoRA)' $(QUICK_HF)

lint: $(MAIN)/.ready
	$(MAIN)/bin/ruff check
	$(MAIN)/bin/ruff format --check
	$(MAIN)/bin/mypy
	$(MAIN)/bin/lint-imports

# The manual as a site, in build/site. A broken link or anchor fails it. It needs no torch.
docs: $(BARE)/.ready
	$(UV) pip install -q -p $(BARE) --group docs
	$(BARE)/bin/python docs/gather.py
	$(BARE)/bin/zensical build --clean --strict

test-main: $(MAIN)/.ready
	$(MAIN)/bin/pytest -q -n 2 --durations=10

test-transformers: $(NEWEST)/.ready
	$(NEWEST)/bin/pytest -q -n 2 tests/hf

test-tokenizers: $(BARE)/.ready
	$(BARE)/bin/pytest -q -n 2 -m 'not engine' $(CORE_TESTS)

# The vLLM tests on another release: make test-vllm VLLM=0.34.0
test-vllm: $(OTHER)/.ready
	$(OTHER)/bin/pytest -q -n 2 tests/vllm

# The newest release is looked up and then pinned, since a resolver would fall back on an older one.
test-vllm-newest: | $(UV)
	$(MAKE) test-vllm VLLM=$$(.venv-tools/bin/pip index versions --ignore-requires-python vllm \
		| sed -n 's/^vllm (\(.*\))$$/\1/p')

# For a GPU machine with no network: see docs/gpu.md. The last two use $(PYTHON) with its own torch
# and Triton, and fetch nothing. DEVICE=cpu rehearses them in miniature, in Triton's interpreter.
DEVICE ?= cuda
GPU_PYTHON ?= 3.12
WHEELS ?= .gpu-wheels
SITE ?= build/gpu-site
ON_cuda := GEN_PLUGINS_TEST_GPU=1 TRITON_INTERPRET=0
ON_cpu := GEN_PLUGINS_TEST_GPU= TRITON_INTERPRET=1 GEN_PLUGINS_ENABLE=triton OMP_NUM_THREADS=1
ON_DEVICE = $(or $(ON_$(DEVICE)),$(error DEVICE must be cuda or cpu)) PYTHONUNBUFFERED=1 \
	PYTHONPATH=$(abspath $(SITE))$(if $(PYTHONPATH),:$(PYTHONPATH)) $(PYTHON)

gpu-wheels: | $(UV)
	.venv-tools/bin/python tests/gpu/prepare.py gather $(WHEELS) $(GPU_PYTHON)

gpu-ready:
	$(ON_DEVICE) tests/gpu/prepare.py install $(WHEELS) $(SITE)

test-gpu: gpu-ready
	$(ON_DEVICE) -m unittest -v $(sort $(wildcard tests/gpu/check_*.py))

bench-gpu: gpu-ready
	$(ON_DEVICE) -m benchmarks.gpu $(PAGE)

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
	$(call install,$(MAIN),--group lint --group examples --group test-engines -e '.[vllm]' vllm==0.36.0)

# Without the vllm extra, whose range would refuse a newer release.
$(OTHER)/.ready: pyproject.toml $(CORE) | $(UV)
	$(call install,$(OTHER),--group test-engines -e . msgspec vllm==$(VLLM))

# The torch that vLLM pins, so that it is downloaded once.
$(NEWEST)/.ready: pyproject.toml $(CORE) | $(UV)
	$(call install,$(NEWEST),--group test-engines -e '.[transformers$(COMMA)xgrammar]' --upgrade-package transformers torch==2.14.0)

$(BARE)/.ready: pyproject.toml $(CORE) | $(UV)
	$(call install,$(BARE),-e . 'tokenizers>=1')
