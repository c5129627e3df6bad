"""Loading the default embedder on a second thread, which shortens a command's start-up."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from facecli.cli.options import Decorator


def preload_default_embedder(*, unless: tuple[str, ...]) -> Decorator:
    """Return a decorator that loads the default embedder's network while the command imports its other modules.

    `unless` names the parameters, other than `embedder` and `device`, with which the command may need another network.
    Apply the decorator directly below `command`, so that it runs before the option groups import their modules.
    """

    def decorate(callback: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(callback)
        def wrapper(**values: Any) -> Any:
            if values["device"] == "cpu" and not any(values[name] for name in ("embedder", *unless)):
                from facecli.embedding.lookup import find_embedder

                find_embedder().start_loading()
            return callback(**values)

        return wrapper

    return decorate
