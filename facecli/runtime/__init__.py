"""The model registry, the ONNX session, the batch runner with its executor, and the result cache."""
