# The whole pipeline on sample faces, or on PHOTOS: a directory with a subdirectory per person.

DEMO := $(OUT)/demo
DEMO_PHOTOS := $(or $(PHOTOS),$(DEMO)/photos)

demo: $(addprefix $(DEMO)/,faces.csv scores.csv names.csv clusters.csv review.html)
	@$(BIN)/python recipes/demo.py report $(DEMO)

$(DEMO)/known.csv $(DEMO)/new.csv $(DEMO)/pairs.csv: $(DEMO)/lists ;

$(DEMO)/lists: $(call get_input_stamp,$(DEMO),$(PHOTOS)) | $(SAMPLES)
	$(BIN)/python recipes/demo.py prepare $(DEMO) $(if $(PHOTOS),"$(PHOTOS)")
	@touch $@

$(DEMO)/faces.csv: $(DEMO)/lists
	$(BIN)/window-detect "$(DEMO_PHOTOS)" -o $@ --draw $(DEMO)/detected

$(DEMO)/all.h5: $(DEMO)/faces.csv
	$(BIN)/embed $< -o $@

$(DEMO)/scores.csv: $(DEMO)/pairs.csv $(DEMO)/all.h5
	$(BIN)/verify-pairs $< --embeddings $(DEMO)/all.h5 -o $@ --metrics $(DEMO)/scores.json

$(DEMO)/clusters.csv: $(DEMO)/all.h5
	$(BIN)/cluster-faces $< -o $@ --metrics $(DEMO)/clusters.json

$(DEMO)/known.h5: $(DEMO)/known.csv
	$(BIN)/embed $< -o $@

$(DEMO)/names.csv: $(DEMO)/new.csv $(DEMO)/known.h5
	$(BIN)/classify-faces $< --gallery $(DEMO)/known.h5 -o $@ --draw $(DEMO)/named --metrics $(DEMO)/names.json

$(DEMO)/review.html: $(DEMO)/names.csv
	$(BIN)/review-faces $< -o $@
