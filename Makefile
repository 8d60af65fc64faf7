# Checks and benchmarks. docs/development.md says what each one covers, and
# scripts/install-tools what each set of tools has.
# ARGS goes to pytest or to the benchmark: make test ARGS='-k upload', make bench ARGS=matmul.

PYTHON ?= python3
export PYTHON

TEST := .tools/test
DEV := .tools/dev
FLOORS := .tools/floors
LANGUAGES := .tools/languages
PROGRAMS := .tools/programs
CLUSTER := .tools/cluster
DEBIAN := .tools/debian
IMAGE := .tools/image
LLAMA := .tools/llama
GPU_HOST := .tools/gpu-host
VULKAN := .tools/vulkan
VALGRIND := .tools/valgrind
S3 := .tools/s3
MODELS := .tools/models
GGML := .tools/ggml
OPENVINO := .tools/openvino
TABLE_PEERS := .tools/table-peers
TRITON := .tools/triton
ARM := .tools/arm
RELEASE := $(CURDIR)/target/release
RELEASED_API := proto/released.binpb

# $(call with,SETS) puts those sets' programs on a command's PATH.
with = PATH="$(subst /bin: ,/bin:,$(1:%=$(CURDIR)/%/bin:))$$PATH"

.PHONY: test test-ci test-floors verify soak lint lint-examples format bench gpu-bundle
.PHONY: test-tools dev-tools lock released-api

test: $(TEST)/installed
	cargo test --locked
	$(TEST)/bin/python -m pytest $(ARGS)

test-ci: dev-tools $(addsuffix /installed,$(CLUSTER) $(DEBIAN) $(LANGUAGES) $(VULKAN) $(S3))
	cargo build --locked
	$(call with,$(PROGRAMS) $(CLUSTER) $(DEBIAN)) \
		$(DEV)/bin/python -m pytest -m 'ci and not verify' $(ARGS)

test-floors: $(FLOORS)/installed
	cargo build --locked
	$(FLOORS)/bin/python -m pytest tests/python/client $(ARGS)

verify: dev-tools $(addsuffix /installed,$(CLUSTER) $(DEBIAN) $(IMAGE) $(LLAMA) $(GPU_HOST) $(VULKAN) $(VALGRIND) $(MODELS) $(TRITON) $(S3) $(ARM)) gpu-bundle
	$(call with,$(PROGRAMS) $(CLUSTER) $(LLAMA) $(DEBIAN) $(VALGRIND)) \
		TENSIDE_TEST_BINARY="$(RELEASE)/tenside" $(DEV)/bin/python -m pytest -m verify $(ARGS)

soak: dev-tools
	cargo build --locked --release
	TENSIDE_TEST_BINARY="$(RELEASE)/tenside" $(DEV)/bin/python -m pytest -m soak -s $(ARGS)

lint: dev-tools
	cargo fmt --all --check
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	$(PROGRAMS)/bin/buf lint
	$(PROGRAMS)/bin/buf format --diff --exit-code
	$(PROGRAMS)/bin/buf breaking --against $(RELEASED_API)
	$(call with,$(PROGRAMS)) scripts/released-api --check
	scripts/generate-python-stubs --check
	$(DEV)/bin/ruff check
	$(DEV)/bin/ruff format --check
	$(DEV)/bin/mypy
	cargo clippy --locked --all-targets -- --deny warnings
	cargo clippy --locked --no-default-features -- --cfg fuzzing --deny warnings

# javac lints as it compiles.
lint-examples: $(PROGRAMS)/installed $(LANGUAGES)/installed
	export $(call with,$(PROGRAMS) $(LANGUAGES)) && \
		(cd examples/go && buf generate && go vet . ./stream && gofmt -d search.go stream) && \
		(cd examples/java && mvn --batch-mode --quiet compile) && \
		(cd examples/node && npm ci && npm run lint)

format: dev-tools
	cargo fmt --all
	$(PROGRAMS)/bin/buf format --write
	$(DEV)/bin/ruff check --fix-only
	$(DEV)/bin/ruff format

bench: $(addsuffix /installed,$(DEV) $(DEBIAN) $(GGML) $(OPENVINO) $(TABLE_PEERS) $(MODELS) $(S3))
	cargo build --locked --release --bin tenside --example bench-driver
	PYTHONPATH=clients/python/src:tests/python:$(GGML):$(OPENVINO):$(TABLE_PEERS) $(DEV)/bin/python -m bench \
		--build "$(RELEASE)" $(ARGS)

gpu-bundle: .tools/uv/installed
	cargo build --locked --release --bin tenside --example bench-driver
	scripts/pack-gpu-bundle

test-tools: $(TEST)/installed

dev-tools: $(DEV)/installed $(PROGRAMS)/installed

# Pins what requirements/*.in name, keeping the pins that still fit. ARGS=--upgrade moves them all.
lock: .tools/uv/installed
	scripts/lock-python $(ARGS)

# Run at a release: from then on, `make lint` refuses changes that would break its clients, and
# additions that do not raise the revision.
released-api: $(PROGRAMS)/installed
	$(call with,$(PROGRAMS)) scripts/released-api

.tools/uv/installed: requirements/uv.txt
	scripts/install-tools uv

$(TEST)/installed $(DEV)/installed $(TRITON)/installed: .tools/%/installed: requirements/%.txt | .tools/uv/installed
	scripts/install-tools $*

$(GPU_HOST)/installed: requirements/dev.txt | .tools/uv/installed

$(addsuffix /installed,$(GGML) $(OPENVINO) $(TABLE_PEERS) $(MODELS)): .tools/%/installed: requirements/%.txt | $(DEV)/installed
	scripts/install-tools $*

$(FLOORS)/installed: requirements/floors.txt | .tools/uv/installed

$(DEBIAN)/installed: requirements/debian.txt scripts/unpack-debian
	scripts/install-tools debian

FROM_CONDA := $(PROGRAMS) $(CLUSTER) $(IMAGE) $(LLAMA) $(GPU_HOST) $(FLOORS) $(LANGUAGES) $(VULKAN) $(VALGRIND) $(S3) $(ARM)
$(FROM_CONDA:=/installed): .tools/%/installed: requirements/%.conda.txt
	scripts/install-tools $*
