"""Landmark schemes, annotated crops and prediction."""
