"""Keeps other libraries from printing notices as they start. Their errors still show.

Nothing is left changed for the caller or its child processes, and a user's own variables hold.
"""

import contextlib
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator

_QUIET_VARIABLES = {
    "TF_CPP_MIN_LOG_LEVEL": "2",
    # oneDNN announces itself at any log level, and is of no use while TensorFlow only reads data.
    "TF_ENABLE_ONEDNN_OPTS": "0",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",  # It would say that it lacks PyTorch.
}


@contextlib.contextmanager
def quiet_import() -> Iterator[None]:
    """Hides the notices of TensorFlow, TFDS or transformers while it is imported."""
    _import_notebook_bars()
    added = {name: value for name, value in _QUIET_VARIABLES.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


@contextlib.contextmanager
def quiet_hub() -> Iterator[None]:
    """Hides the hub's advice to sign in. Its download bars and its warnings of retries stay."""
    _import_notebook_bars()

    def is_other_message(record: logging.LogRecord) -> bool:
        return "unauthenticated requests" not in record.getMessage()

    logger = logging.getLogger("huggingface_hub.utils._http")
    logger.addFilter(is_other_message)
    try:
        yield
    finally:
        logger.removeFilter(is_other_message)


def _import_notebook_bars() -> None:
    """Imports `tqdm.auto` before a library does, since in a notebook it asks for ipywidgets."""
    if "tqdm.auto" not in sys.modules:
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module("tqdm.auto")
