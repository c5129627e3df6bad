"""The trainer, export, quantization and calibration, with data sets in `data` and one task per model in `tasks`.

Only this package imports Keras. After `import facecli.training`, `keras.models.load_model` opens the project's models.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

# TensorFlow reads these variables once, when it is imported.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # off by default on AVX2, where it trains 1.6 times as fast


def _register_layers() -> None:
    import_module("facecli.training.layers")


class _KerasImportHook:
    """Registers the custom layers when Keras is imported, so that `data` works without Keras and starts quickly."""

    def find_spec(self, name: str, *_arguments: Any) -> ModuleSpec | None:
        if name != "keras":
            return None
        sys.meta_path.remove(self)
        try:
            spec: Any = find_spec(name)
        finally:
            sys.meta_path.insert(0, self)  # a caller may look Keras up without importing it
        if spec is None or spec.loader is None:
            return None
        execute_module = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute_module(module)
            _register_layers()

        spec.loader.exec_module = execute_and_register
        return spec


if sys.modules.get("keras"):
    _register_layers()
else:
    sys.meta_path.insert(0, _KerasImportHook())
