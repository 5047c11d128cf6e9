"""The interface of every way to adapt a frozen backbone, ours and the user's."""

from collections.abc import Mapping
from typing import Any, ClassVar

from flax import linen as nn
from jaxtyping import Array, Bool, Float, PyTree

from data_pipelines.batching.collate import Layout
from mmprompt_jax.config.settings import GroupSettings, Settings
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.tokens import Tokens, Tuning

Path = tuple[str, ...]  # Of a parameter.
MEMORY = "memory"  # Within a method's tree, beside its parameters.


class Method(nn.Module):
    """Its fields are its section of the config. Override only the hooks that it needs.

    A hook that makes parameters is marked `@nn.compact`.
    """

    tree: ClassVar[str] = ""  # Its name among the parameters; by default that of its section.
    also_reads: ClassVar[tuple[str, ...]] = ()  # Other sections whose settings matter to it.
    # Its `tune` gives only `deltas`, linear and alike for all rows, which an export can merge.
    merges: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        # These run outside any forward pass, where Flax would refuse a module that they make.
        outside = "applies", "check", "layout", "head", "prepare", "remember"
        for name in vars(cls).keys() & outside:
            nn.nowrap(vars(cls)[name])
        super().__init_subclass__(**options)

    @property
    def title(self) -> str:
        """What reports call it."""
        return type(self).__name__

    @property
    def consults(self) -> str:
        """Names a second model, such as a CLIP, which stays frozen and is not stored with a run.

        Its output for each modality that a row shows is in `context.batch["consulted"]`.
        """
        return ""

    @property
    def memory(self) -> PyTree:
        """What `remember` returned; None while the first parameters are being made."""
        return self.get_variable("params", MEMORY)

    @property
    def sees_encoders(self) -> bool:
        """Whether a hook of its own could need an encoder to be traced, though it is cached."""
        return type(self).tune is not Method.tune or type(self).fuse is not Method.fuse

    def applies(self, settings: Settings) -> bool:
        """Whether it is on. It may raise a `UserError` for settings that contradict it."""
        return True

    def check(self, encoders: Mapping[str, EncoderSpec], settings: Settings) -> None:
        """Refuses a backbone that it cannot adapt, before any data is read."""

    def added_tokens(self, encoder: str, problem: Problem) -> int:
        """Returns how much longer it makes an encoder's sequence, for planning batches."""
        return 0

    def layout(self, layout: Layout, problem: Problem) -> Layout:
        """Returns how examples are to become arrays."""
        return layout

    def head(self, head: nn.Module, problem: Problem, settings: Settings) -> nn.Module:
        """Returns the module that maps `(features, context)` to logits."""
        return head

    def groups(self) -> Mapping[str, GroupSettings]:
        """Returns optimiser groups of its own, beside those under `optimizer.*`."""
        return {}

    def group(self, path: Path) -> str:
        """Returns the optimiser group of one of its parameters, or "fixed" if it never trains."""
        return "prompts"

    def unfreezes(self, path: Path) -> str | None:
        """Returns the group of a parameter of the backbone, if it wants that one trained."""
        return None

    def prepare(self, params: dict[str, Any], setup: Any) -> dict[str, Any]:
        """Returns its first parameters, for which it may go through `setup.batches()`."""
        return params

    def remember(self, setup: Any) -> dict[str, Any]:
        """Returns arrays of any size, made from the training rows through `setup.observe`.

        They never train. A run stores them once, outside its checkpoints.
        """
        return {}

    def batch_loss(self, rows: PyTree, real: Bool[Array, "N"]) -> Float[Array, ""]:
        """Returns a loss that compares a step's examples, from what `context.compare` was given.

        It gets the whole batch however that is split, and must use no parameter but through `rows`.
        Rows that are not `real` may hold anything.
        """
        raise NotImplementedError

    def tune(self, encoder: str, tokens: Tokens, context: Context) -> Mapping[int, Tuning]:
        """Given the tokens that enter an encoder, returns what it adds to some of the layers."""
        return {}

    def fuse(self, tokens: dict[str, Tokens], context: Context) -> dict[str, Tokens]:
        """Given each modality's tokens just before they are joined, returns those to join."""
        return tokens
