# Pipelines on the user's data. Each writes to $(MODELS)/NAME/, with the model, its metrics and its plots.
# IMAGES is the directory of an annotation file's photos, and OPTIONS is passed to the training command.
# album, event and audit train nothing, and write to $(OUT).

$(call require_variable,album,PHOTOS)
$(call require_variable,event,PHOTOS)
$(call require_variable,event,GUESTS)
$(call require_variable,audit,PHOTOS)
$(call require_variable,people,PHOTOS)
$(call require_variable,embedder,PHOTOS)
$(call require_variable,verify,PAIRS)
$(call require_variable,detector,ANNOTATIONS)
$(call require_variable,keypoints,CSV)
$(call require_variable,landmarks,ANNOTATIONS)

%/loss.png: %/model.h5
	$(BIN)/plot-log $(firstword $(wildcard $*/model.log.csv) $*/model.final.log.csv) -o $@

# The labels file is user data, so it is stored with the photos, where deleting $(OUT) does not remove it.
LABELS ?= $(PHOTOS)/labels.csv

album: | $(CORE)
	@mkdir -p $(OUT)
	$(BIN)/embed "$(PHOTOS)" -o $(OUT)/album.h5
	$(BIN)/label-faces $(OUT)/album.h5 --labels "$(LABELS)" --open

EVENT_RUN := $(OUT)/event
DELIVERY ?= $(EVENT_RUN)/delivery
EVENT_LABELS_OPTION = $(if $(filter-out file,$(origin LABELS))$(shell test -f "$(LABELS)" && echo exists),--labels "$(LABELS)")

# Every step always runs, and reuses its own results, so that a corrected label or a new selfie is never missed.
event: | $(CORE)
	@mkdir -p "$(EVENT_RUN)"
	$(BIN)/embed "$(PHOTOS)" --no-people -o "$(EVENT_RUN)/faces.h5"
	$(BIN)/classify-faces "$(EVENT_RUN)/faces.h5" --gallery "$(GUESTS)" $(EVENT_LABELS_OPTION) -o "$(EVENT_RUN)/names.csv"
	$(BIN)/rank-faces "$(EVENT_RUN)/names.csv" -o "$(EVENT_RUN)/ranked.csv" --folders "$(DELIVERY)" --copy $(OPTIONS)

# The 3D shape for head pose. Only 300-W's training faces are read.
mean-shape: | $(CORE)
	$(BIN)/python recipes/mean_shape.py facecli/landmarks/mean_shape.txt $(FACES_300W)

AUDIT_RUN := $(OUT)/audit
GROUPS_OPTION = $(if $(GROUPS_CSV),--groups "$(GROUPS_CSV)")

# eval-scores always runs, so that the exit status follows a --require in OPTIONS, and a failure deletes no result.
audit: $(AUDIT_RUN)/findings.html $(AUDIT_RUN)/scores.csv
	$(BIN)/eval-scores $(AUDIT_RUN)/scores.csv -o $(AUDIT_RUN)/rates.csv --metrics $(AUDIT_RUN)/metrics.json \
		--plot $(AUDIT_RUN)/det.png $(OPTIONS)

$(AUDIT_RUN)/faces.h5: $(call get_input_stamp,$(AUDIT_RUN),$(PHOTOS),$(IMAGES)) | $(CORE)
	$(BIN)/embed "$(PHOTOS)" $(IMAGES_OPTION) --people --expect-face -o $@

$(AUDIT_RUN)/findings.csv: $(AUDIT_RUN)/faces.h5
	$(BIN)/audit-faces $< $(IMAGES_OPTION) -o $@ --cleaned $(@D)/cleaned.csv --metrics $(@D)/findings.json

$(AUDIT_RUN)/findings.html: $(AUDIT_RUN)/findings.csv
	$(BIN)/review-faces $< $(IMAGES_OPTION) -o $@

$(AUDIT_RUN)/pairs.csv: $(AUDIT_RUN)/findings.csv $(call get_input_stamp,$(AUDIT_RUN)/groups,$(GROUPS_CSV))
	$(BIN)/make-pairs $(@D)/cleaned.csv $(IMAGES_OPTION) $(GROUPS_OPTION) --impostors 30000 -o $@

$(AUDIT_RUN)/scores.csv: $(AUDIT_RUN)/pairs.csv
	$(BIN)/verify-pairs $< $(IMAGES_OPTION) --embeddings $(@D)/faces.h5 -o $@

people: $(MODELS)/people/loss.png

$(MODELS)/people/known.h5: $(call get_input_stamp,$(MODELS)/people,$(PHOTOS)) | $(TRAIN)
	$(BIN)/embed "$(PHOTOS)" $(IMAGES_OPTION) --augment-to 6 -o $@

$(MODELS)/people/model.h5: $(MODELS)/people/known.h5
	$(BIN)/train-classifier $< $(IMAGES_OPTION) -o $@ --metrics $(@D)/metrics.json --suspects $(@D)/suspects.csv $(OPTIONS)

verify: $(MODELS)/verify/loss.png $(MODELS)/verify/scores.csv

$(MODELS)/verify/model.h5: $(call get_input_stamp,$(MODELS)/verify,$(PAIRS),$(IMAGES)) | $(TRAIN)
	$(BIN)/train-verifier "$(PAIRS)" $(IMAGES_OPTION) -o $@ --metrics $(@D)/metrics.json $(OPTIONS)

# Scored by the plain distance unless TEST gives pairs that the verifier has not seen.
$(MODELS)/verify/scores.csv: $(MODELS)/verify/model.h5 $(call get_input_stamp,$(MODELS)/verify/test,$(TEST))
	$(BIN)/verify-pairs "$(or $(TEST),$(PAIRS))" $(IMAGES_OPTION) $(if $(TEST),--verifier $<) -o $@ \
		--metrics $(@D)/$(if $(TEST),test,training).json --plot $(@D)/roc.png

# Three fifths of the people are trained on, one fifth calibrates the result, and one fifth tests it beside the default.
EMBEDDER_RUN := $(MODELS)/embedder
embedder: $(addprefix $(EMBEDDER_RUN)/,loss.png roc.png default.json)

$(addprefix $(EMBEDDER_RUN)/,training.csv calibration.csv pairs.csv): $(EMBEDDER_RUN)/lists ;

$(EMBEDDER_RUN)/lists: $(call get_input_stamp,$(EMBEDDER_RUN),$(PHOTOS),$(IMAGES)) | $(TRAIN)
	$(BIN)/python recipes/split_people.py "$(PHOTOS)" $(@D) $(if $(IMAGES),"$(IMAGES)")
	@touch $@

$(EMBEDDER_RUN)/trained.h5: $(EMBEDDER_RUN)/training.csv
	$(BIN)/train-embedder $< -o $@ --metrics $(@D)/metrics.json $(OPTIONS)

$(EMBEDDER_RUN)/model.h5: $(EMBEDDER_RUN)/calibration.csv $(EMBEDDER_RUN)/trained.h5
	$(BIN)/calibrate-embedder $< --embedder $(word 2,$^) -o $@ --metrics $(@D)/calibration.json

$(EMBEDDER_RUN)/loss.png: $(EMBEDDER_RUN)/trained.h5
	$(BIN)/plot-log $(@D)/trained.log.csv -o $@

$(EMBEDDER_RUN)/roc.png: $(EMBEDDER_RUN)/pairs.csv $(EMBEDDER_RUN)/model.h5
	$(BIN)/verify-pairs $< --embedder $(word 2,$^) -o $(@D)/scores.csv --metrics $(@D)/test.json --plot $@

$(EMBEDDER_RUN)/default.json: $(EMBEDDER_RUN)/pairs.csv
	$(BIN)/verify-pairs $< -o /dev/null --metrics $@

detector: $(MODELS)/detector/loss.png $(MODELS)/detector/curve.png

$(MODELS)/detector/model.h5: $(call get_input_stamp,$(MODELS)/detector,$(ANNOTATIONS),$(IMAGES)) | $(TRAIN)
	$(BIN)/train-detector "$(ANNOTATIONS)" $(IMAGES_OPTION) -o $@ --metrics $(@D)/metrics.json $(OPTIONS)

$(MODELS)/detector/curve.png: $(MODELS)/detector/model.h5 $(call get_input_stamp,$(MODELS)/detector/test,$(TEST))
	$(BIN)/eval-detector $< --truth "$(or $(TEST),$(ANNOTATIONS))" $(IMAGES_OPTION) --plot $@ \
		--metrics $(@D)/$(if $(TEST),test,training).json

keypoints: $(MODELS)/keypoints/loss.png $(MODELS)/keypoints/errors.png

$(MODELS)/keypoints/data.npz: $(call get_input_stamp,$(MODELS)/keypoints,$(CSV)) | $(TRAIN)
	$(BIN)/prepare-keypoints "$(CSV)" -o $@

$(MODELS)/keypoints/model.h5: $(MODELS)/keypoints/data.npz
	$(BIN)/train-landmarks $< -o $@ --metrics $(@D)/metrics.json $(OPTIONS)

$(MODELS)/keypoints/errors.png: $(MODELS)/keypoints/model.h5 $(call get_input_stamp,$(MODELS)/keypoints/test,$(TEST))
	$(BIN)/eval-landmarks $< --truth "$(or $(TEST),$(@D)/data.npz)" --plot $@ --worst $(@D)/worst.png \
		--metrics $(@D)/$(if $(TEST),test,training).json

landmarks: $(MODELS)/landmarks/loss.png $(MODELS)/landmarks/errors.png

$(MODELS)/landmarks/data.lmdb: $(call get_input_stamp,$(MODELS)/landmarks,$(ANNOTATIONS),$(IMAGES)) | $(TRAIN)
	$(BIN)/build-lmdb "$(ANNOTATIONS)" $(IMAGES_OPTION) -o $@

$(MODELS)/landmarks/model.h5: $(MODELS)/landmarks/data.lmdb
	$(BIN)/train-landmarks $< -o $@ --metrics $(@D)/metrics.json $(OPTIONS)

$(MODELS)/landmarks/errors.png: $(MODELS)/landmarks/model.h5 $(call get_input_stamp,$(MODELS)/landmarks/test,$(TEST))
	$(BIN)/eval-landmarks $< --truth "$(or $(TEST),$(@D)/data.lmdb)" $(IMAGES_OPTION) --plot $@ --worst $(@D)/worst.png \
		--metrics $(@D)/$(if $(TEST),test,training).json
