"""Defines `Method`, the interface of every way to adapt a frozen backbone, ours and the user's."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from flax import linen as nn
from jaxtyping import Array, Bool, Float, PyTree

from data_pipelines.batching.collate import Collator
from mmprompt_jax.config.settings import GroupSettings, Settings
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.tokens import Tokens, Tuning

Path = tuple[str, ...]  # The keys that lead to a parameter in a tree of them.
MEMORY = "memory"  # The key of what a method remembers, in its tree beside its parameters.


class ForwardPass(NamedTuple):
    """Holds one pass of the whole model over a micro-batch, for `Method.unmasked_loss`.

    A multiple-choice question has a row for each candidate answer, with logits for Yes and No.
    """

    context: Context  # Has the pass's `inputs`, which of them are `present`, and their `tokens`.
    features: Float[Array, "B D"]  # What the head has read.
    logits: Float[Array, "B C"]


class Method(nn.Module):
    """Adapts a frozen backbone, through hooks that all do nothing by default.

    A method is a Flax module whose fields are its section of the config. Override only the hooks
    that you need, and mark one that makes parameters with `@nn.compact`. They are called:

        when the model is built     applies, check, added_tokens, layout, head
        before training starts      groups, group, unfreezes, remember, prepare
        in every forward pass       tune, fuse, batch_loss
        in training only            unmasked_loss

    Attributes:
        tree: The name of its tree of parameters. By default that is the name of its section.
        also_reads: The other sections of the config whose settings change what it does, so that a
            sweep can tell its cells apart.
        merges: Set it if `tune` returns only `deltas` that are linear and alike for all rows, as
            LoRA's are. An export then adds them to the backbone's matrices.
        without_rows: If it has `held_rows`, the flags that train a model without them.
    """

    tree: ClassVar[str] = ""
    also_reads: ClassVar[tuple[str, ...]] = ()
    merges: ClassVar[bool] = False
    without_rows: ClassVar[str] = ""

    def __init_subclass__(cls, **options: Any) -> None:
        """Exempts the hooks that a subclass runs outside the forward pass from Flax's wrapping."""
        # These run outside any forward pass, where Flax would refuse a module that they make.
        unbound_hooks = "applies", "check", "layout", "head", "prepare", "remember"
        for name in vars(cls).keys() & unbound_hooks:
            nn.nowrap(vars(cls)[name])
        super().__init_subclass__(**options)

    @property
    def title(self) -> str:
        """The name that reports give the method."""
        return type(self).__name__

    @property
    def consults(self) -> str:
        """The folder or hub name of a second frozen model, a CLIP or a SigLIP, or "" for none.

        That model's embedding [B, E] of each text and image is in `context.batch["consulted"]`, by
        the input's name, with zeros in the rows that lack it. A run does not store its weights.
        """
        return ""

    @property
    def held_rows(self) -> str:
        """What the trained method holds of single training rows, in words, or "" for nothing.

        `export` refuses a model that holds rows, unless it is told to keep them. A method with a
        `remember` is taken to hold rows, so set this to "" if yours keeps only sums over many.
        """
        return "the arrays that it made from the training rows" if remembers(self) else ""

    @property
    def memory(self) -> PyTree:
        """The arrays that `remember` returned, or None while parameters are being initialised."""
        return self.get_variable("params", MEMORY)

    @property
    def sees_encoders(self) -> bool:
        """Whether an encoder whose output is cached must still be traced for this method.

        Tracing an encoder calls `tune` and fills `context.embed`, and a hook may rely on either.
        So this is true if the method has a `tune` or a `fuse`. Set it to False if yours only reads
        the encoders' outputs: that saves some seconds of tracing, and changes no result.
        """
        return type(self).tune is not Method.tune or type(self).fuse is not Method.fuse

    def applies(self, settings: Settings) -> bool:
        """Returns whether the method is on. It may raise a `UserError` for clashing settings."""
        return True

    def check(self, encoders: Mapping[str, EncoderSpec], settings: Settings) -> None:
        """Raises a `UserError` if it cannot adapt these encoders. No data has been read yet."""

    def added_tokens(self, encoder: str, problem: Problem) -> int:
        """Returns how much longer the method makes an encoder's sequence, for planning batches."""
        return 0

    def layout(self, layout: Collator, problem: Problem) -> Collator:
        """Returns the `Collator` that turns examples into arrays: the given one, or a changed copy.

        What its `collate` returns is in `context.inputs` and `context.batch`, under the same keys.
        """
        return layout

    def head(self, head: nn.Module, problem: Problem, settings: Settings) -> nn.Module:
        """Returns the head: the given one, a changed copy, or a module to replace it.

        A head is called as `head(features, context)`, and returns logits [B, classes]. What the
        `features` [B, D] hold depends on the backbone:

        - ViLT: the final state of the text's [CLS] token, before the pooler.
        - Towers: the inputs' vectors side by side, in the order of `problem.modalities`. Each is as
          wide as its tower, has a mean square of 1, and is zero where the input is absent.
          `context.split_features(features)` gives them by name.
        - A language model: the final state at [MASK], or at [CLS] if the template has no [MASK].
          A multiple-choice question has a row for each candidate answer.
        """
        return head

    def groups(self) -> Mapping[str, GroupSettings]:
        """Returns new optimiser groups by name, which join those under `optimizer.*`."""
        return {}

    def group(self, path: Path) -> str:
        """Returns the optimiser group of one of its parameters, or "fixed" if that never trains.

        The path starts within the method's own tree.
        """
        return "prompts"

    def unfreezes(self, path: Path) -> str | None:
        """Returns the optimiser group in which to train a parameter of the backbone, or None."""
        return None

    def prepare(self, params: dict[str, Any], setup: Any) -> dict[str, Any]:
        """Returns the values that the method's parameters start training with.

        Args:
            params: Its own tree of parameters, as initialised.
            setup: The run's `Setup`, for the pretrained weights or for `setup.batches()`.
        """
        return params

    def remember(self, setup: Any) -> dict[str, Any]:
        """Returns arrays of any size, made from the training rows through `setup.observe`.

        Its hooks read them back as `memory`. They never train, so a run stores them only once.
        """
        return {}

    def batch_loss(self, rows: PyTree, real: Bool[Array, "N"]) -> Float[Array, ""]:
        """Returns a loss that compares a step's examples. Only `context.compare` calls it.

        It must use no parameter but through `rows`.

        Args:
            rows: The arrays that were given to `context.compare`, joined into [N, ...] for the
                whole step, however that is split into micro-batches.
            real: False for the rows of padding, which may hold anything.
        """
        raise NotImplementedError

    def unmasked_loss(self, masked: ForwardPass, unmasked: ForwardPass) -> Float[Array, "#B"]:
        """Returns a loss for each example that may use the inputs which the missing rule hid.

        If a method overrides this, training runs the model a second time, on the same rows with
        nothing hidden. Validation, testing and prediction neither load those nor call this hook.
        Such a method learns from more data than one without it: say so when you compare them.

        Args:
            masked: The ordinary pass, whose logits get the task's loss. Its context has the labels.
            unmasked: The second pass. It runs as in scoring, without dropout, labels or added
                losses. An input that an example really lacks is absent here too. Gradients flow
                through it unless you stop them, and what you do not use of it is not computed.
        """
        raise NotImplementedError

    def tune(self, encoder: str, tokens: Tokens, context: Context) -> Mapping[int, Tuning]:
        """Returns what the method adds to some of an encoder's layers, by their number from 0.

        It is called for each encoder, just before that runs.

        Args:
            encoder: The encoder's name in `context.problem.encoders`.
            tokens: The encoder's embedded input.
            context: The forward pass, which says among other things what each row lacks.
        """
        return {}

    def fuse(self, tokens: dict[str, Tokens], context: Context) -> dict[str, Tokens]:
        """Returns the tokens that the backbone is to join, given those of each input by name.

        - ViLT gives its embedded text and image, and encodes the result as one sequence.
        - Towers give one token for each input, which is masked where the input is absent. The
          result's means, side by side, are the head's features.
        - A language model gives its embedded text, and the frames of each other input. It reads
          the text, and in front of it whatever is returned under a new name.
        """
        return tokens


def remembers(method: Method) -> bool:
    """Returns whether a method overrides `remember`, and so stores arrays from training rows.

    Only in such a method is the entry `MEMORY` of the parameters' tree reserved for those arrays.
    In any other, it is an ordinary parameter that happens to have this name.
    """
    return type(method).remember is not Method.remember


def reads_unmasked(method: Method) -> bool:
    """Returns whether a method overrides `unmasked_loss`, and so trains on hidden inputs too."""
    return type(method).unmasked_loss is not Method.unmasked_loss


def is_vilt(encoders: Mapping[str, EncoderSpec], settings: Settings) -> bool:
    """Returns whether the arguments of `Method.check` describe ViLT.

    Its encoder is called "joint", but so is the tower of an input that has that name.
    """
    input_names = [modality.name for modality in settings.data.modalities]
    return "joint" in encoders and "joint" not in input_names
