"""The formats of public data sets and of prepared training data."""
