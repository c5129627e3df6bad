"""Training data sets, the batch loader and splits. Nothing here imports Keras."""
