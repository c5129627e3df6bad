# make demo | test | bench, a pipeline on your data (see docs/pipelines.md), or a bundled model's recipe.

PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
DATA ?= data
OUT ?= out
MODELS ?= models
BIN := $(VENV)/bin
IMAGES_OPTION = $(if $(IMAGES),--images "$(IMAGES)")

.PHONY: demo test test-environment test-plain lint docs bench album event audit people verify embedder detector keypoints landmarks face5 face68 facebox faceid faceid-large faceid-small vgg mean-shape bundle
.DELETE_ON_ERROR:
.DEFAULT_GOAL := demo

# Virtual environment: $(VENV)/with-EXTRA marks that facecli is installed with that extra.

$(VENV)/uses-python-$(PYTHON_VERSION):
	@sh recipes/environment.sh "$(PYTHON)" $(PYTHON_VERSION) "$(VENV)"
	@touch $@

# INSTALLER=uv downloads and unpacks in parallel, and compiles no bytecode.
INSTALLER ?= pip
INSTALL_WITH_pip = $(BIN)/python -m pip install --quiet
INSTALL_WITH_uv = $(INSTALL_WITH_pip) uv && $(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python

$(VENV)/with-%: setup.cfg $(VENV)/uses-python-$(PYTHON_VERSION)
	$(INSTALL_WITH_$(INSTALLER)) --editable '.$(if $(filter core,$*),,[$(subst -,$(comma),$*)])'
	@$(BIN)/python -m compileall -q facecli
	@touch $@

comma := ,
CORE := $(VENV)/with-core
TRAIN := $(VENV)/with-train
SAMPLES := $(VENV)/with-demo
ALL := $(VENV)/with-train-video-demo-cluster-test

test-environment: $(ALL)

test: $(ALL)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The main job as users install it: from a wheel, without extras, on the latest NumPy.
# The wheel is built from a temporary copy, because setuptools would include stale files from an earlier build/.
test-plain: $(ALL)
	set -e; temporary=$$(mktemp -d); trap 'rm -rf "$$temporary"' EXIT; \
	cp -R facecli README.md pyproject.toml setup.cfg "$$temporary"; \
	sh recipes/environment.sh "$(PYTHON)" $(PYTHON_VERSION) "$$temporary/venv"; \
	"$$temporary/venv/bin/python" -m pip install --quiet --no-compile "$$temporary"; \
	FACECLI_PLAIN_INSTALL="$$temporary/venv" $(BIN)/pytest tests/test_end_to_end.py

lint: $(ALL)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: | $(ALL)
	$(BIN)/python recipes/command_reference.py > docs/commands.md
	$(BIN)/python recipes/example_image.py docs/example.jpg
	$(BIN)/python recipes/labeling_page_screenshot.py docs/naming-page.png

# Users' paths may contain spaces and be directory trees, so a pipeline depends on a stamp file named by a digest
# of its inputs and options: $(call get_input_stamp,DIRECTORY,PATH,PATH).

ANY_PYTHON = $(firstword $(wildcard $(BIN)/python) python3)
get_input_stamp = $(1)/inputs-$(shell $(ANY_PYTHON) recipes/digest.py '$(subst ','\'',$(OPTIONS))' "$(2)" "$(3)").stamp
require_variable = $(if $(filter $(1),$(MAKECMDGOALS)),$(if $($(2)),,$(error give your data as: make $(1) $(2)=...)))

%.stamp:
	@mkdir -p $(@D) && rm -f $(@D)/inputs-*.stamp && touch $@

include recipes/demo.mk recipes/pipelines.mk recipes/bundled.mk

# Benchmarks need the public data sets in $(DATA), and a peer environment with conda-forge's dlib.

PEER ?= $(OUT)/peer
BENCHMARKS ?= speed libraries commands service albums video anonymization verification learning clustering audit detection landmarks ranking scale training_rate agreement

$(PEER)/bin/python:
	micromamba create --yes --quiet --prefix $(PEER) --channel conda-forge python=3.11 'dlib=*=cpu*' face_recognition 'setuptools<80'

$(PEER)/bin/deface: $(PEER)/bin/python
	$< -m pip install --quiet deface onnx onnxruntime

bench: $(ALL) $(PEER)/bin/deface $(if $(filter detection,$(BENCHMARKS)),vgg)
	for name in $(BENCHMARKS); do \
		DATA="$(DATA)" WORK="$(OUT)/bench" PEER="$(PEER)" $(BIN)/python benchmarks/$$name.py || exit; \
	done
