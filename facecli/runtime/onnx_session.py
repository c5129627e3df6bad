"""The inference engine. Each graph runs on one thread: the executor distributes images over the cores."""

from pathlib import Path

import numpy as np
import onnxruntime

from facecli.core.errors import FacecliError
from facecli.core.records import Array

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
# By default, CUDA times every convolution algorithm for each new size of input, and image sizes vary.
PROVIDER_OPTIONS = {"cpu": {}, "cuda": {"cudnn_conv_algo_search": "HEURISTIC"}}

onnxruntime.disable_telemetry_events()  # on Windows, ORT_DISABLE_TELEMETRY has no effect


class OnnxSession:
    """A callable ONNX graph. It takes its inputs positionally, and casts float inputs to float32."""

    def __init__(self, graph: bytes | Path, device: str = "cpu", name: object = None) -> None:
        """Load `graph` on `device`, "cpu" or "cuda". `name` identifies the model in error messages."""
        check_device(device)
        if device != "cpu" and isinstance(graph, bytes) and b"DequantizeLinear" in graph:
            device = "cpu"  # CUDA has no integer convolutions, and would copy each tensor to the host and back
        self._name = name or graph
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        options.enable_mem_pattern = False  # a pattern is kept per input size, and image sizes vary
        try:
            self._session = onnxruntime.InferenceSession(
                graph, options, [(PROVIDERS[device], PROVIDER_OPTIONS[device])], enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise self._make_error("cannot be loaded as an ONNX model", error) from error
        if PROVIDERS[device] not in self._session.get_providers():
            raise FacecliError(f"`device={device}`: ONNX Runtime could not start that device")
        self.inputs = self._session.get_inputs()
        self._input_dtypes = [
            (graph_input.name, np.float32 if graph_input.type == "tensor(float)" else None)
            for graph_input in self.inputs
        ]
        self.output_names: list[str] = [output.name for output in self._session.get_outputs()]

    def __call__(self, *arrays: Array) -> list[Array]:
        try:
            feed = {
                name: np.asarray(array, dtype) for (name, dtype), array in zip(self._input_dtypes, arrays, strict=True)
            }
            return self._session.run(None, feed)
        except Exception as error:
            if "Failed to allocate" in str(error) or "bad_alloc" in str(error):
                raise MemoryError from error
            raise self._make_error("failed on its input", error) from error

    def _make_error(self, problem: str, error: Exception) -> FacecliError:
        return FacecliError(f"{self._name}: {problem} ({' '.join(str(error).split())})")


def check_device(device: str) -> None:
    if PROVIDERS[device] not in onnxruntime.get_available_providers():
        raise FacecliError(f"`device={device}`: no GPU provider here; install onnxruntime-gpu in place of onnxruntime")
