"""ROC curves and the metrics of each task."""
