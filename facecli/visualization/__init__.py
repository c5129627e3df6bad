"""Drawing, plots, directories of face crops, and the review page."""
