"""Finds integers in a sorted array, in NumPy or in JAX."""

import math

import numpy as np
from jaxtyping import Int

from mmprompt_jax.methods.stack.learner import AnyArray


def search_sorted(known: Int[AnyArray, "V"], values: Int[AnyArray, "N T"]) -> Int[AnyArray, "N T"]:
    """Returns how many of the sorted `known` integers are below each value.

    JAX's own search is a loop that cannot be converted to ONNX. So there the integers are cut into
    about √V blocks. One comparison finds a value's block, and another its place in that block.
    """
    if isinstance(values, np.ndarray):
        return np.searchsorted(known, values)
    xp = values.__array_namespace__()
    side = math.isqrt(len(known)) + 1
    padded = xp.pad(known, (0, side * side - len(known)), constant_values=np.iinfo(np.int32).max)
    blocks = padded.reshape(side, side)
    block = (blocks[:, -1] < values[..., None]).sum(-1)
    return block * side + (blocks[block] < values[..., None]).sum(-1)
