"""Guards the reading of the JSON objects in which an export keeps what held-out rows taught."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from data_pipelines.errors import UserError


@contextlib.contextmanager
def reading_version(content: Mapping[str, Any], version: int, name: str) -> Iterator[None]:
    """Raises a `UserError` if an object is newer than `version`, or the body cannot read it.

    Args:
        content: The object, with its "version".
        version: The newest version that the body reads.
        name: What the object holds, in the plural, for messages.
    """
    try:
        if content["version"] > version:
            raise UserError(f"A newer mmprompt-jax stored these {name}. Upgrade it.")
        yield
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"The stored {name} are damaged: {error!r}.") from None
