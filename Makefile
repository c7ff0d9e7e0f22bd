PYTHON ?= python3
# For .venv alone. Pinned, since the newest torch pulls gigabytes.
TORCH ?= torch==2.13.0
# The tests use its interpreter and compiler.
TRITON ?= triton>=3.7,<3.8
ARGS ?= +experiment=mfu_910b
BIN := .venv/bin

# Where $(PYTHON) has torch_npu, runs use its packages, through an environment that adds only what it lacks.
HAS_TORCH_NPU := $(shell $(PYTHON) -c 'from importlib.util import find_spec; print(find_spec("torch_npu") and 1 or "")')
ifdef HAS_TORCH_NPU
RUN_IN := .venv-ascend-$(firstword $(shell $(PYTHON) -c 'import sys; print(sys.prefix)' | cksum))
else
RUN_IN := .venv
endif
NAMES_DEVICE := $(filter device=%,$(ARGS))
# Settings begin with `key=value` or `-m`. A verb chooses its own device.
IS_SETTINGS := $(findstring =,$(firstword $(ARGS)))$(filter -m,$(firstword $(ARGS)))
ON_NPU := $(if $(NAMES_DEVICE),,$(and $(HAS_TORCH_NPU),$(IS_SETTINGS),device=npu))

.PHONY: run first-contact test lint stacks benchmarks stack-is-usable

run: $(RUN_IN)/.product
	$(RUN_IN)/bin/python -m runner $(ON_NPU) $(ARGS)

first-contact: $(RUN_IN)/.product
	$(RUN_IN)/bin/python -m pip install --quiet pytest hypothesis
	$(RUN_IN)/bin/python -m runner first_contact

test: lint .venv/.browser
	$(BIN)/python -m pytest -n 2 --dist worksteal --durations 15

lint: .venv/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every stack of docs/install.md, or those in STACKS.
stacks:
	$(PYTHON) -m tests.stacks $(STACKS)

benchmarks: .venv/.tests
	$(BIN)/python -m tests.benchmarks

# Before anything is downloaded.
stack-is-usable:
	@$(PYTHON) -c 'import sys; from runner.devices.npu_stack import why_no_torch_npu; sys.exit(why_no_torch_npu())'

.venv-ascend-%/.product: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(PYTHON) -c 'import site; [print(f"import site; site.addsitedir({path!a})") for path in [site.getusersitepackages()][:site.ENABLE_USER_SITE] + site.getsitepackages()]' \
		> "$$($(@D)/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/host.pth"
	$(@D)/bin/python -m pip install --quiet --editable .
	touch $@

.venv/.product: pyproject.toml | $(if $(or $(NAMES_DEVICE),$(filter test lint benchmarks,$(MAKECMDGOALS))),,stack-is-usable)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[cuda]"
	touch $@

.venv/.tests: .venv/.product
	$(BIN)/python -m pip install --quiet "$(TORCH)" "$(TRITON); sys_platform == 'linux'" --editable ".[test]"
	touch $@

# The report is tested in a real browser.
.venv/.browser: .venv/.product
	@command -v chromium >/dev/null || { apt-get update -qq && apt-get install -y -qq chromium >/dev/null; } \
		|| { echo "The tests need chromium on the PATH. Install it, then run this again."; exit 1; }
	touch $@
