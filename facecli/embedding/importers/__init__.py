"""One module for each third-party format of weights. An embedder's `format` in `models.toml` names its module.

A module has `load_graph(path, exact=...)`, which returns ONNX. It is in floats if `exact`, or else may be quantized.
A module whose network can be fine-tuned also has `load_backbone(path)`.
"""
