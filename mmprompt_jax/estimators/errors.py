"""Gives an estimator's errors the type and the words that users of scikit-learn expect."""

import contextlib
import re
from collections.abc import Iterator

from mmprompt_jax.errors import Stopped, UserError


class UserValueError(UserError, ValueError):
    """Reports bad input to an estimator, which in scikit-learn is a `ValueError`."""


@contextlib.contextmanager
def as_scikit_learn_raises() -> Iterator[None]:
    """Makes each `UserError` raised within a `ValueError` too, and has it call the data X."""
    try:
        yield
    except UserError as error:
        message = re.sub(r"The (train|given) frame|train\.arrow", "X", str(error))
        raise UserValueError(message) from None
    except Stopped:
        # Cross-validation would take any other exception for a failed fit, and start the next one.
        raise KeyboardInterrupt from None
