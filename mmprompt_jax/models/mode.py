"""How one forward pass is carried out, and its dropout."""

import zlib
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt32

from data_pipelines.batching.shaping import Pack

Site = str | np.uint32 | UInt32[Array, ""]  # A name, or its `site_key`.


class Mode(struct.PyTreeNode):
    dropout_keys: UInt32[Array, "B"] | None = None  # One for each example; None when scoring.
    dropout_rate: float = struct.field(pytree_node=False, default=0.0)
    dtype: Any = struct.field(pytree_node=False, default=jnp.float32)
    attention: str = struct.field(pytree_node=False, default="plain")
    remat: bool = struct.field(pytree_node=False, default=False)
    # The plain path: leave padding between text and image, and compute every token of every layer.
    padded: bool = struct.field(pytree_node=False, default=False)
    multiple: int = struct.field(pytree_node=False, default=1)  # Encoders pad their input to it.
    scan: bool = struct.field(pytree_node=False, default=False)  # Over layers that are alike.
    # Of one encoder: the room into which it packs its input, and the rows that it is to read.
    pack: Pack | None = None
    live: Bool[Array, "B"] | None = None

    def dropout(
        self, x: Float[Array, "B S D"], site: Site, places: Int[Array, "#B S"]
    ) -> Float[Array, "B S D"]:
        """Drops by a hash of the example, the site, the token's place and the channel.

        So the mask does not depend on padding, on neighbours in the batch or on the devices.
        The hash also fuses into the operation before it, which `jax.random` is too long to do.
        """
        return self.dropout_at(x, site, places[..., None], jnp.arange(x.shape[-1]))

    def dropout_at(self, x: Array, site: Site, *coordinates: Int[Array, "..."]) -> Array:
        """The same for any array, given coordinates that broadcast to its shape."""
        if self.dropout_keys is None or self.dropout_rate == 0:
            return x
        keys = jnp.expand_dims(self.dropout_keys, range(self.dropout_keys.ndim, x.ndim))
        bits = _mix(keys ^ (site_key(site) if isinstance(site, str) else site))
        for coordinate in coordinates:
            bits = _mix(bits + coordinate.astype(jnp.uint32) * np.uint32(0x9E3779B9))
        kept = bits >= np.uint32(self.dropout_rate * 2**32)
        return jnp.where(kept, x * (1 / (1 - self.dropout_rate)), 0)


def site_key(name: str) -> np.uint32:
    return np.uint32(zlib.crc32(name.encode()))


def _mix(bits: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
