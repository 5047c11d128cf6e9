"""Defines the audio tower: Whisper's encoder, run on a clip's own length and not on 30 seconds."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Bool, Float

from mmprompt_jax.models.activations import gelu
from mmprompt_jax.models.context import Arrays, Context
from mmprompt_jax.models.embeddings import normal
from mmprompt_jax.models.encoder import Encoder
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.tokens import Tokens, resized
from mmprompt_jax.models.towers import Transformer

RATE = 16_000  # Samples in a second.
WINDOW = 400  # Samples in a frame of the spectrogram.
HOP = 160  # Samples from one frame to the next.
SAMPLES_PER_TOKEN = 2 * HOP


class AudioTower(Transformer):
    """Encodes a waveform by a log-mel spectrogram, two convolutions and a transformer."""

    bands: int  # The number of mel bands.
    positions: int  # Sound beyond so many tokens is not read.

    @property
    def width(self) -> int:
        return self.spec.width

    @nn.compact
    def __call__(self, modality: str, context: Context) -> Tokens:
        """Returns a token for each 20 ms that the clip has begun, unpooled."""
        with jax.named_scope("embeddings"):
            tokens = self._embed(context.inputs[modality], context.mode)
        encoder = Encoder(self.spec, left_aligned=True, name="encoder")
        states = encoder(tokens, context.tune(modality, tokens), context.mode_of(modality))
        return Tokens(states, tokens.mask)

    @nn.nowrap
    def _embed(self, sound: Arrays, mode: Mode) -> Tokens:
        """Returns the transformer's input, from "waveform" [B, samples] and "length" [B]."""
        most_samples = self.positions * SAMPLES_PER_TOKEN
        waveform = sound["waveform"][:, :most_samples]
        samples = waveform.shape[1]
        lengths = sound["length"][:, None]
        positions = jnp.arange((samples + SAMPLES_PER_TOKEN - 1) // SAMPLES_PER_TOKEN)[None]
        mask = positions * SAMPLES_PER_TOKEN < jnp.maximum(lengths, 1)
        # As in pretraining, silence follows a clip, up to the limit.
        padded_length = jax.core.min_dim(positions.size * SAMPLES_PER_TOKEN + WINDOW, most_samples)
        waveform = jnp.where(jnp.arange(samples) < lengths, waveform, 0)
        x = log_mel(resized(waveform, padded_length), mask.repeat(2, axis=1), self.bands)

        # Each convolution is a dense map of three neighbouring frames. A real token's frames are
        # all real, so only the spectrogram needs masking.
        for stride in 1, 2:
            frames = x.shape[1]
            x = jnp.pad(x, [(0, 0), (1, 1), (0, 0)])
            neighbours = [x[:, shift : shift + frames : stride] for shift in range(3)]
            x = jnp.concatenate(neighbours, axis=-1)
            x = nn.Dense(self.width, dtype=mode.dtype, name=f"convolution_{stride}")(x)
            x = gelu(x.astype(jnp.float32))
        x += self.param("positions", normal, (self.positions, self.width))[: positions.size]
        return Tokens(mode.dropout(x, "/".join(self.path), positions), mask)


def log_mel(
    waveform: Float[Array, "B samples"], real: Bool[Array, "B F"], bands: int
) -> Float[Array, "B F bands"]:
    """Returns the first F frames of Whisper's spectrogram, with zeros where they are not `real`."""
    mirrored = jnp.pad(waveform, [(0, 0), (WINDOW // 2, WINDOW // 2)], mode="reflect")
    frames = mirrored[:, jnp.arange(real.shape[1])[:, None] * HOP + jnp.arange(WINDOW)]
    spectrum = jnp.fft.rfft(frames * np.float32(np.hanning(WINDOW + 1)[:-1]))
    power = spectrum.real**2 + spectrum.imag**2
    band_power = jnp.matmul(power, _mel_filters(bands), precision="highest")
    level = jnp.log10(jnp.maximum(band_power * real[..., None], 1e-10))
    level = jnp.maximum(level, level.max((1, 2), keepdims=True) - 8)  # 80 dB below the peak.
    return (level + 4) / 4 * real[..., None]


def _mel_filters(bands: int) -> Float[np.ndarray, "frequencies bands"]:
    """Returns triangular filters of equal area, evenly spaced on Slaney's mel scale.

    That scale is linear up to 15 mel, which is 1 kHz, and logarithmic above.
    """
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / log_step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * log_step))
    low = edges[:-2]
    peak = edges[1:-1]
    high = edges[2:]
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)[:, None]
    triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
    return (triangles.clip(0) * 2 / (high - low)).astype(np.float32)
