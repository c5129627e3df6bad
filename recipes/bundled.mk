# The recipes of the bundled models, and of the window classifier that the benchmarks measure.
# data/README.md says what goes in $(DATA). Only training lists are read here.

WIDER := $(DATA)/wider/wider_face_split/wider_face_train.mat --images $(DATA)/wider/WIDER_train/images
FACES_300W := $(addprefix $(DATA)/300w/,lfpw/trainset helen/trainset afw)
TEACHER := $(DATA)/models/yunet_n_dynamic.onnx

BUNDLED := face5 face68 facebox faceid faceid-large faceid-small

$(BUNDLED) vgg: %: $(MODELS)/%/model.h5
vgg: $(MODELS)/vgg/unseen.csv

bundle: $(BUNDLED)
	for name in $^; do cp $(MODELS)/$$name/model.h5 facecli/weights/$$name.h5; done

$(MODELS)/face5/data.lmdb: | $(TRAIN)
	$(BIN)/build-lmdb $(DATA)/lfwnet/trainImageList.txt $(FACES_300W) --five-points --size 128 --margin 0.45 --quality 88 -o $@

$(MODELS)/face5/model.h5: $(MODELS)/face5/data.lmdb
	$(BIN)/train-landmarks $< --input-size 80 --epochs 60 --batch-size 64 --lr 0.005 --val-fraction 0.03 -o $@

$(MODELS)/face68/data.lmdb: | $(TRAIN)
	$(BIN)/build-lmdb $(FACES_300W) --size 256 --margin 0.4 --quality 90 -o $@

$(MODELS)/face68/model.h5: $(MODELS)/face68/data.lmdb
	$(BIN)/train-landmarks $< --width 32 --input-size 112 --epochs 160 --lr 0.004 --val-fraction 0.03 -o $@

# All but WIDER's labels are model-labelled: boxes by YuNet, and landmarks by face5, or by YuNet on profiles.
FACEBOX := $(MODELS)/facebox
FACEBOX_LABELS := $(addprefix $(FACEBOX)/,news.csv poses.csv portraits.csv objects.csv)
CLASSES_WITH_PEOPLE := Faces|BACKGROUND|accordion|buddha|cellphone|dollar_bill|euphonium|saxophone|wheelchair

$(FACEBOX)/news.txt: LIST_IMAGES = $(BIN)/python recipes/unlabeled_news.py $(DATA)/fddb
$(FACEBOX)/poses.txt: LIST_IMAGES = find $(abspath $(DATA))/aflw2000 -name '*.jpg' | sort
$(FACEBOX)/portraits.txt: LIST_IMAGES = seq -f '$(abspath $(DATA))/fairface/train/%.0f.jpg' 1 14 35000; \
	find $(abspath $(DATA))/aaf -name '*.jpg' | sort | awk 'NR % 13 == 0'
$(FACEBOX)/objects.txt: LIST_IMAGES = find $(abspath $(DATA))/caltech101 $(abspath $(DATA))/pets -name '*.jpg' -size -60k \
	| grep -Ev '$(CLASSES_WITH_PEOPLE)' | sort
$(FACEBOX_LABELS:.csv=.txt): | $(TRAIN)
	@mkdir -p $(@D)
	($(LIST_IMAGES)) > $@

$(addprefix $(FACEBOX)/,news-detections.csv portraits-detections.csv): %-detections.csv: %.txt $(MODELS)/face5/model.h5
	$(BIN)/predict-landmarks $< --detector $(TEACHER) --detector-threshold 0.3 --model $(word 2,$^) -o $@

$(addprefix $(FACEBOX)/,poses-detections.csv objects-detections.csv): %-detections.csv: %.txt
	$(BIN)/window-detect $< --detector $(TEACHER) --threshold 0.3 -o $@

$(FACEBOX_LABELS): $(FACEBOX)/%.csv: $(FACEBOX)/%-detections.csv
	$(BIN)/python recipes/facebox_labels.py $* $< $@

$(FACEBOX)/wider-points.csv: | $(TRAIN)
	@mkdir -p $(@D)
	$(BIN)/window-detect $(DATA)/wider/WIDER_train/images --detector $(TEACHER) --min-face 12 -o $@

$(FACEBOX)/wider-corrected.csv: $(FACEBOX)/wider-points.csv
	$(BIN)/python recipes/facebox_labels.py corrected $< $@

# Pretraining, on WIDER and subsets of the news images, in three rounds. The later rounds train on the images on which
# the previous round's model disagrees with the teacher.
PRETRAINING := $(FACEBOX)/pretraining
PRETRAIN_FACEBOX = $(BIN)/train-detector $(WIDER) $< --points $(FACEBOX)/wider-points.csv --val-fraction 0.02 -o $@

define SELECT_DISPUTED_IMAGES
$(BIN)/window-detect $(basename $(word 2,$^)).txt --detector $< --threshold 0.1 -o $(@:.csv=-student.csv)
$(BIN)/python recipes/disputed_images.py $(word 2,$^) $(@:.csv=-student.csv) $@
endef

$(PRETRAINING)/news-1.csv: LINE_FILTER := NR % 2 == 1
$(PRETRAINING)/news-2.csv: LINE_FILTER := NR % 2 == 0
$(PRETRAINING)/news-3.csv: LINE_FILTER := NR % 8
$(addprefix $(PRETRAINING)/news-,1.csv 2.csv 3.csv): $(FACEBOX)/news.txt $(MODELS)/face5/model.h5
	@mkdir -p $(@D)
	awk '$(LINE_FILTER)' $< > $(@:.csv=.txt)
	$(BIN)/predict-landmarks $(@:.csv=.txt) --detector $(TEACHER) --detector-threshold 0.3 --model $(word 2,$^) -o $@

$(PRETRAINING)/round-1.h5: $(PRETRAINING)/news-1.csv $(FACEBOX)/wider-points.csv
	$(PRETRAIN_FACEBOX) --epochs 13

$(PRETRAINING)/disputed-2.csv: $(PRETRAINING)/round-1.h5 $(PRETRAINING)/news-2.csv
	$(SELECT_DISPUTED_IMAGES)

$(PRETRAINING)/round-2.h5: $(PRETRAINING)/disputed-2.csv $(PRETRAINING)/round-1.h5
	$(PRETRAIN_FACEBOX) --init $(word 2,$^) --epochs 10 --lr 0.0012 --seed 1

$(PRETRAINING)/disputed-3.csv: $(PRETRAINING)/round-2.h5 $(PRETRAINING)/news-3.csv
	$(SELECT_DISPUTED_IMAGES)

$(FACEBOX)/start.h5: $(PRETRAINING)/disputed-3.csv $(PRETRAINING)/round-2.h5
	$(PRETRAIN_FACEBOX) --init $(word 2,$^) --epochs 18 --lr 0.0015 --seed 2

# WIDER is listed twice, so that its hard faces are sampled twice as often.
TRAIN_FACEBOX = $(BIN)/train-detector $(firstword $(WIDER)) $(WIDER) $(FACEBOX_LABELS) --init $< --points $(word 2,$^) \
	--lr 0.0008 --val-fraction 0.03 -o $@

$(FACEBOX)/first.h5: $(FACEBOX)/start.h5 $(FACEBOX)/wider-points.csv $(FACEBOX_LABELS)
	$(TRAIN_FACEBOX) --epochs 3

$(FACEBOX)/second.h5: $(FACEBOX)/first.h5 $(FACEBOX)/wider-corrected.csv
	$(TRAIN_FACEBOX) --epochs 5 --batch-size 32 --seed 1

# The last two stages have WIDER's real landmarks, and the objects in which the second stage detects a face in any rotation.
$(FACEBOX)/mined.csv: $(FACEBOX)/second.h5 $(FACEBOX)/objects.txt
	$(BIN)/python recipes/mine_false_detections.py $^ $@

TUNE_FACEBOX = $(BIN)/train-detector $(WIDER) $(filter %.csv,$^) --init $< --points $(DATA)/wider/labelv2/train/labelv2.txt -o $@

$(FACEBOX)/third.h5: $(FACEBOX)/second.h5 $(addprefix $(FACEBOX)/,news.csv poses.csv portraits.csv mined.csv)
	$(TUNE_FACEBOX) $(firstword $(WIDER)) --lr 0.0008 --epochs 4 --val-fraction 0.04 --seed 3

$(FACEBOX)/model.h5: $(FACEBOX)/third.h5 $(FACEBOX)/portraits.csv $(FACEBOX)/mined.csv
	$(TUNE_FACEBOX) --lr 0.0003 --epochs 1 --val-fraction 0.05 --seed 4

# The teacher's embeddings are computed once and stored. Without hardware for bfloat16, run `make faceid PRECISION=`.
FACEID := $(MODELS)/faceid
PRECISION ?= --bfloat16

$(addprefix $(FACEID)/,calibration.csv cohort.csv cohort-half.csv third.csv): $(FACEID)/training.csv ;

$(FACEID)/training.csv: | $(TRAIN)
	@mkdir -p $(@D)
	$(BIN)/python recipes/faceid_lists.py $(DATA) $(@D)

$(FACEID)/teacher.h5: $(FACEID)/training.csv
	$(BIN)/embed $< --embedder esp-mbf -o $@

$(FACEID)/trained.h5: $(FACEID)/teacher.h5
	$(BIN)/train-embedder $< --init esp-mbf --teacher esp-mbf --epochs 3 --lr 0.002 --val-fraction 0.02 $(PRECISION) -o $@

# Identities in one album are more similar than those of the calibration set, so the FMR is lower than the usual 0.0001.
$(FACEID)/faceid.h5: $(FACEID)/calibration.csv $(FACEID)/trained.h5 $(FACEID)/cohort.csv
	$(BIN)/calibrate-embedder $< --embedder $(word 2,$^) --cohort $(word 3,$^) --far 0.00003 -o $@

$(FACEID)/model.h5: $(FACEID)/faceid.h5
	cp $< $@

# Each of these is distilled from the model that it starts from. A third of faceid's list keeps the larger one's training
# to about an hour of one core.
LARGE := $(MODELS)/faceid-large
SMALL := $(MODELS)/faceid-small

$(LARGE)/%: START := edgeface-base
$(LARGE)/%: SCHEDULE := --epochs 2 --lr 0.0006
$(SMALL)/%: START := edgeface-s
$(SMALL)/%: SCHEDULE := --epochs 1 --lr 0.0008

$(LARGE)/teacher.h5 $(SMALL)/teacher.h5: $(FACEID)/third.csv
	@mkdir -p $(@D)
	$(BIN)/embed $< --embedder $(START) -o $@

$(LARGE)/trained.h5 $(SMALL)/trained.h5: %/trained.h5: %/teacher.h5
	$(BIN)/train-embedder $< --init $(START) --teacher $(START) $(SCHEDULE) --freeze 29 --val-fraction 0.02 -o $@

# An embedder takes its name from the file that calibrate-embedder writes.
$(LARGE)/model.h5 $(SMALL)/model.h5: %/model.h5: %/trained.h5 $(FACEID)/calibration.csv $(FACEID)/cohort-half.csv
	$(BIN)/calibrate-embedder $(word 2,$^) --embedder $< --cohort $(word 3,$^) --far 0.0001 -o $*/$(notdir $*).h5
	cp $*/$(notdir $*).h5 $@

# Three rounds on model-labelled news photos: each model's false positives are among the next one's background crops.
VGG := $(MODELS)/vgg
MINE_HARD_NEGATIVES = $(BIN)/prepare-windows $(VGG)/news.csv --detector $< --min-face 64 -o $@

$(VGG)/news.csv: LINE_FILTER := NR % 6 == 0
$(VGG)/unseen.csv: LINE_FILTER := NR % 42 == 1
$(VGG)/news.csv $(VGG)/unseen.csv: | $(TRAIN)
	@mkdir -p $(@D)
	$(BIN)/python recipes/unlabeled_news.py $(DATA)/fddb | awk '$(LINE_FILTER)' > $(@:.csv=.txt)
	$(BIN)/window-detect $(@:.csv=.txt) --detector $(TEACHER) --threshold 0.3 -o $@

$(VGG)/first.h5: $(VGG)/news.csv
	$(BIN)/prepare-windows $< -o $(@D)/plain.npz
	$(BIN)/train-detector $(@D)/plain.npz --epochs 2 -o $@

$(VGG)/second.npz: $(VGG)/first.h5
	$(MINE_HARD_NEGATIVES) --seed 1

$(VGG)/second.h5: $(VGG)/second.npz
	$(BIN)/train-detector $< --init $(@D)/first.h5 --epochs 2 --val-fraction 0.03 -o $@

$(VGG)/third.npz: $(VGG)/second.h5
	$(MINE_HARD_NEGATIVES) --seed 2

$(VGG)/model.h5: $(VGG)/second.npz $(VGG)/third.npz
	$(BIN)/train-detector $^ --init $(@D)/second.h5 --epochs 3 --val-fraction 0.05 -o $@

facecli/embedding/importers/dlib_int8.npz: | $(CORE)
	$(BIN)/python recipes/calibrate_dlib.py $(DATA)
