"""Post-training quantization of ONNX graphs to 8-bit integers.

The quantizer for dlib's ResNet runs without training, so it is in `facecli.embedding.importers.qdq_graph`.
"""
