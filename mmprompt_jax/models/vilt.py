"""ViLT, the frozen backbone of the paper: one transformer over a text's tokens and an image's.

The model is from Kim, Son and Kim, "ViLT: Vision-and-Language Transformer Without Convolution or
Region Supervision" (ICML 2021, Section 3.1). Lee et al. (CVPR 2023, Sections 3.1 to 3.3) freeze it,
and train prompts and a head. A forward pass is:

    text    = LayerNorm(word + position) + text type                [B, T, D]
    image   = [class token; projected patches] + position + type    [B, 1 + P, D]
    h       = [text; image]                                         [B, T + 1 + P, D]
    h       = layer(prompt, h), for each layer                      in `encoder.py`
    feature = LayerNorm(h) at the text's [CLS] token                [B, D]

B counts examples, T a text's tokens and P an image's patches. D is the width, 768 in ViLT-B/32.
The pooler and the classifier that read the feature both train, and are in `heads.py`.

A missing modality is replaced by a dummy input (Lee et al., Section 3.1), which is attended to like
any other. A missing text is the empty string, so [CLS] [SEP], and a missing image is all white.
Only the prompts are told which case an example is in.
"""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from mmprompt_jax.models.context import Context
from mmprompt_jax.models.embeddings import (
    ImageEmbeddings,
    ImageSpec,
    TextEmbeddings,
    TextSpec,
    normal,
)
from mmprompt_jax.models.encoder import Encoder, EncoderSpec
from mmprompt_jax.models.network import Fusion
from mmprompt_jax.models.tokens import Tokens


class Vilt(Fusion):
    """Embeds a text and an image, and encodes them as one sequence."""

    spec: EncoderSpec
    text_spec: TextSpec
    image_spec: ImageSpec

    @property
    def encoders(self) -> dict[str, EncoderSpec]:
        """Its one transformer, which methods know as "joint"."""
        return {"joint": self.spec}

    @property
    def width(self) -> int:
        return self.spec.width

    @nn.compact
    def __call__(self, context: Context) -> Float[Array, "B D"]:
        """Returns the final state of each example's text [CLS] token."""
        with jax.named_scope("embeddings"):
            text, image = self._embed(context)

        # A few later methods change or add tokens here. The paper's prompts do not.
        parts = context.fuse({"text": text, "image": image})
        tokens = Tokens.join(parts.values())  # [B, T + 1 + P, D]
        tokens = tokens.replace(states=tokens.states.astype(context.mode.dtype))
        added_length = tokens.mask.shape[1] - text.mask.shape[1] - image.mask.shape[1]
        mode = context.mode_of("joint", added_length)

        # The plain path leaves a short text's padding between it and its image, and masks it. The
        # fast path moves all padding to the end, and cuts the rows to the longest real sequence.
        # Positions have been added by now, so both give the same result.
        if not mode.padded:
            longest = context.inputs["slots"].shape[1]
            tokens = tokens.left_aligned(longest + added_length)

        encoder = Encoder(self.spec, left_aligned=not mode.padded, name="encoder")
        cls_index = jnp.zeros((len(tokens.mask), 1), jnp.int32)

        def encode() -> Float[Array, "B D"]:
            # The prompts come in here (Lee et al., Section 3.2): `methods/prompts.py` gives each
            # layer those of each example's missing case, and the encoder attaches them.
            tunings = context.tune("joint", tokens)
            return encoder(tokens, tunings, mode, read_at=cls_index)[:, 0]

        context.feature_widths["joint"] = self.width
        # This is `encode()`, unless nothing before the head trains and its result is cached.
        return context.encoded("joint", encode)

    @nn.nowrap
    def _embed(self, context: Context) -> tuple[Tokens, Tokens]:
        """Returns the text's tokens [B, T, D] and the image's [B, 1 + P, D], with their types.

        It reads these arrays, which `ViltCollator` makes:
            text: "tokens" [B, T], the WordPiece ids, and "length" [B], how many are not padding.
            image: "patches" [B, P, pixels], as bytes; "grid" [B, 2], each image's rows and columns
                of patches; and "white" [B], which marks the missing images.
        """
        words = context.inputs["text"]
        embed_text = TextEmbeddings(self.text_spec, self.width, name="text")
        text = embed_text(words["tokens"], words["length"], context.mode)

        pixels = context.inputs["image"]
        embed_image = ImageEmbeddings(self.image_spec, self.width, name="image")
        image = embed_image(pixels["patches"], context.mode, pixels["grid"], pixels["white"])

        # One learned vector for each modality tells the transformer which a token belongs to.
        text_type, image_type = self.param("modality_types", normal, (2, self.width))
        context.share_text_embeddings("text", embed_text, text_type)
        text = text.replace(states=text.states + text_type)
        image = image.replace(states=image.states + image_type)
        return text, image
