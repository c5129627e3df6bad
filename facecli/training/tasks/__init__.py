"""One training task per model: its network, its loss and its export. Importing this package loads Keras."""

from facecli.core.errors import FacecliError
from facecli.core.extras import format_install_command
from facecli.training.stderr_suppression import suppress_stderr

try:
    with suppress_stderr():
        import keras

        keras.ops.zeros(1)  # the first operation looks for a GPU, and reports when there is none
except ModuleNotFoundError as error:
    raise FacecliError(f"training needs {error.name}: run {format_install_command('train')}") from error
