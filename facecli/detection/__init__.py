"""One module per face detector, test-time augmentation, and the detection stage."""
