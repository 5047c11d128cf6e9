"""Gives an estimator's errors the type and the words that users of scikit-learn expect."""

import contextlib
import re
from collections.abc import Iterator

from mmprompt_jax.errors import Stopped, UserError


class UserValueError(UserError, ValueError):
    """Reports bad input to an estimator, which in scikit-learn is a `ValueError`."""


def reworded(message: str) -> str:
    """Returns a run's error or warning with X in place of the frames and files that X became."""
    # The val and test frames are copies of rows of X, which would be listed and counted again.
    message = re.sub(r"\n  The (val|test) frame, .*", "", message)
    message = re.sub(r"^[\d,]+ bad rows?:", "Bad rows:", message)
    return re.sub(r"The (train|given) frame|[^\s(]*train\.arrow", "X", message)


@contextlib.contextmanager
def as_scikit_learn_raises() -> Iterator[None]:
    """Makes each `UserError` raised within a `ValueError` too, and has it call the data X."""
    try:
        yield
    except UserError as error:
        raise UserValueError(reworded(str(error))) from None
    except Stopped:
        # Cross-validation would take any other exception for a failed fit, and start the next one.
        raise KeyboardInterrupt from None
