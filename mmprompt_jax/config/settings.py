"""Defines the config's keys and their defaults, which are the paper's.

The keys under `data` are in `data_pipelines/settings.py`. Those of a method, such as
`prompt.length`, are the fields of its class in `mmprompt_jax/methods/`.
"""

import dataclasses
import re
from typing import Annotated, Any, Literal

from data_pipelines.errors import UserError
from data_pipelines.settings import DataSettings
from mmprompt_jax.config.keys import Range

Count = Annotated[int, Range(1)]  # A whole number from 1 up.
Natural = Annotated[int, Range(0)]  # A whole number from 0 up.
Amount = Annotated[float, Range(0)]  # Any number from 0 up.
Share = Annotated[float, Range(0, 1)]  # A fraction.


@dataclasses.dataclass(frozen=True)
class BackboneSettings:
    """Holds the `backbone.*` keys: the pretrained model, or a pretrained encoder for each input."""

    # One model that reads the inputs together, such as ViLT: a hub id, a folder or a .ckpt file.
    name: str = "dandelin/vilt-b32-mlm"
    # In place of `name`, a separate encoder (a tower) for texts: a hub id or a folder.
    text: str = ""
    # The tower for images and for a video's frames. It may also stand beside a language model.
    image: str = ""
    # The tower for sounds.
    audio: str = ""
    # A hub id or a folder to take the tokenizer from. "" takes the backbone's own.
    tokenizer: str = ""
    # The dropout rate inside the backbone. It stays on in frozen layers, as in the paper.
    dropout: Annotated[float, Range(0, 0.9)] = 0.1
    # Whether to fine-tune all of the backbone's weights, which are otherwise frozen.
    trainable: bool = False
    # What ViLT sees for an absent image: a white square, a white image of the hidden one's size
    # (the authors' rule, which leaks the aspect ratio), or no image tokens at all.
    absent_image: Literal["white", "original_size", "omit"] = "white"


@dataclasses.dataclass(frozen=True)
class LossSettings:
    """Holds the `loss.*` keys."""

    # Each class is weighted by its rarity to this power. At 0 every example counts the same, and
    # at 1 every class does.
    balance: Annotated[Share, "Class balance"] = 0.0


@dataclasses.dataclass(frozen=True)
class CalibrationSettings:
    """Holds the `calibration.*` keys, which adjust the model's outputs once training has ended."""

    # For a multi-label task: give each class the threshold with the best F1 on validation.
    thresholds: bool = False
    # Divide the logits by a temperature for each missing case, fitted on validation.
    temperatures: bool = False
    # For a multi-label task: set each class's threshold from how common it is in training.
    priors: bool = False


@dataclasses.dataclass(frozen=True)
class MissingRule:
    """Says which inputs are hidden from the examples of one split."""

    # The name of the input to hide. "both" gives an equal share to each incomplete case, and "one"
    # to each case that lacks a single input.
    type: str = "both"
    # The paper's missing rate η: the share of the complete examples that lose an input.
    rate: Share = 0.7


@dataclasses.dataclass(frozen=True)
class MissingSettings:
    """Holds the `missing.*` keys, which simulate missing modalities by hiding inputs."""

    # What is hidden in each of the three splits.
    train: MissingRule = MissingRule()
    val: MissingRule = MissingRule()
    test: MissingRule = MissingRule()
    # Whether each complete training example draws a new missing case in every epoch.
    resample: bool = False
    # A folder of the missing tables that the authors' code stores, to use in place of our draws.
    tables: str = ""


@dataclasses.dataclass(frozen=True)
class TrainSettings:
    """Holds the `train.*` keys: how long to train, and how the best checkpoint is chosen."""

    # The number of passes over the training split.
    epochs: Count = 20
    # The examples in one update, over all devices. Gradients are accumulated if they do not fit.
    batch_size: Count = 256
    # Training and its schedule end at this step if the epochs would run longer. 0 sets no limit.
    max_steps: Natural = 0
    # How often in each epoch the validation split is scored.
    validations_per_epoch: Count = 5
    # The main metric, which chooses the best checkpoint. "auto" is the task's own.
    metric: Literal[
        "auto", "accuracy", "macro_f1", "macro_ap", "auroc", "mae", "rmse", "r2", "loss"
    ] = "auto"
    # Whether to score the best checkpoint on the test split at the end.
    test: bool = True
    # The folder of an earlier run, whose trained parameters this one starts from.
    init_from: str = ""


@dataclasses.dataclass(frozen=True)
class GroupSettings:
    """Holds AdamW's settings for one group of parameters."""

    # The peak rate, which is reached at the end of the warm-up.
    learning_rate: Amount = 1e-2
    # Each update shrinks the weights by this times the learning rate.
    weight_decay: Amount = 0.02


@dataclasses.dataclass(frozen=True)
class OptimizerSettings:
    """Holds the `optimizer.*` keys of AdamW, whose rate rises linearly and then falls to 0."""

    # For the prompts, and any other parameter of a method that names no other group.
    prompts: GroupSettings = GroupSettings()
    # For the classifier on top of the backbone, with ViLT's pooler.
    head: GroupSettings = GroupSettings()
    # For small layers added inside the backbone, such as LoRA's.
    adapters: GroupSettings = GroupSettings(learning_rate=1e-3)
    # For those of the backbone's weights that are not frozen.
    backbone: GroupSettings = GroupSettings(learning_rate=1e-4)
    # The share of all steps in which the learning rate rises from 0 to its peak.
    warmup: Share = 0.1
    # How the learning rate falls after the warm-up.
    schedule: Literal["linear", "cosine"] = "linear"
    # Whether weight decay also applies to the biases. It always applies to all else.
    decay_biases: bool = False
    # The decay rates of Adam's running means of the gradient and of its square.
    beta1: Annotated[float, Range(0, 0.99999)] = 0.9
    beta2: Annotated[float, Range(0, 0.99999)] = 0.98
    # What Adam adds to the denominator of an update, so that it is never 0.
    epsilon: Amount = 1e-8
    # A gradient with a larger global norm is scaled down to this. 0 turns clipping off.
    clip_norm: Amount = 0.0


@dataclasses.dataclass(frozen=True)
class RuntimeSettings:
    """Holds the `runtime.*` keys, which say how a run is carried out and not what it computes.

    They may therefore change when a run resumes.
    """

    # The number format of the computation. "auto" is bfloat16 on accelerators that have it.
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    # The attention kernel: plain XLA, cuDNN on a GPU, or splash attention on a TPU.
    attention: Literal["auto", "plain", "cudnn", "splash"] = "auto"
    # The most tokens that a device computes at once, in one micro-batch. 0 fits it to the memory.
    token_budget: Natural = 0
    # Whether to lay the real tokens of all examples end to end, so that no padding is computed.
    packing: bool = True
    # Whether to compile layers that are alike as one loop: quicker to compile, but not to run.
    scan_layers: bool = False
    # The most micro-batch shapes to compile for training. Packing needs at most 2.
    max_shapes: Count = 8
    # Gigabytes of each device for keeping the training images there. None takes what fits.
    device_data_gb: Amount | None = None
    # The number of devices over which one copy of the backbone's weights is split.
    fsdp: Count = 1
    # A checkpoint is saved at each best score, and besides after this many steps or this many
    # seconds. 0 turns either off.
    checkpoint_steps: Natural = 0
    checkpoint_seconds: Amount = 600.0
    # Whether to keep compiled programs on disk, so that later runs start sooner.
    compilation_cache: bool = True
    # Whether to keep on disk the outputs of encoders that training cannot change.
    cache_outputs: bool = True
    # Gigabytes of disk for the outputs of the frozen layers below the first adapted one, or 0.
    layer_cache_gb: Amount = 10.0
    # The steps to record with the profiler, as FIRST:LAST. "" records none.
    profile_steps: str = ""

    def __post_init__(self) -> None:
        """Raises an error if `profile_steps` is set, but names no steps."""
        if self.profile_steps and not self.profiled_steps:
            raise UserError(
                "runtime.profile_steps must be FIRST:LAST with 1 <= FIRST <= LAST, such as 10:12, "
                f"not {self.profile_steps!r}."
            )

    @property
    def profiled_steps(self) -> range:
        """Returns the steps that `profile_steps` names. They count from 1, as in the log."""
        ends = re.fullmatch("([1-9][0-9]*):([0-9]+)", self.profile_steps)
        return range(int(ends[1]), int(ends[2]) + 1) if ends else range(0)


@dataclasses.dataclass(frozen=True)
class Section:
    """Holds the settings of a method, or of a user's tower or source, and gives them as attributes.

    For example, `settings.prompt` is a section, and `settings.prompt.length` one of its values.
    """

    name: str
    values: tuple[tuple[str, Any], ...]  # Pairs of a field and its value, so that it is hashable.

    def __getattr__(self, field: str) -> Any:
        """Returns the value of the field with this name."""
        # Copying and unpickling call this before `values` is set, so `self.values` would recurse.
        for name, value in vars(self).get("values", ()):
            if name == field:
                return value
        raise AttributeError(field)


@dataclasses.dataclass(frozen=True)
class Settings:
    """Holds all the settings of a run, checked and frozen. `to_settings` makes it from a config."""

    # Decides the initial parameters, the order of the examples, the missing masks and dropout.
    seed: Annotated[int, Range(0, 2**31 - 1)] = 0
    data: DataSettings = dataclasses.field(default_factory=DataSettings)
    backbone: BackboneSettings = BackboneSettings()
    loss: LossSettings = LossSettings()
    calibration: CalibrationSettings = CalibrationSettings()
    missing: MissingSettings = MissingSettings()
    train: TrainSettings = TrainSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    runtime: RuntimeSettings = RuntimeSettings()
    # The sections of the methods and of the user's classes. Each is also an attribute by its name.
    sections: tuple[Section, ...] = dataclasses.field(default=(), metadata={"setting": False})

    def __post_init__(self) -> None:
        """Raises an error if settings of different sections clash.

        The backbone must be either one joint model or a set of towers.
        """
        if self.missing.tables and self.data.folds:
            raise UserError(
                "The authors' tables are for the published splits, so missing.tables cannot be "
                "used with data.folds."
            )
        backbone = self.backbone
        # With a template, backbone.image stands beside a language model, and is not half of a pair.
        image_tower = "" if self.data.template else backbone.image
        has_both_kinds = backbone.name and (backbone.text or image_tower)
        needs_pair = not (backbone.name or self.data.inputs or self.data.template)
        if has_both_kinds or (needs_pair and not (backbone.text and image_tower)):
            raise UserError(
                "Set either backbone.name, or both backbone.text and backbone.image, "
                "and leave the other empty."
            )

    def __getattr__(self, name: str) -> Section:
        """Returns the section with this name, as in `settings.prompt`."""
        for section in vars(self).get("sections", ()):
            if section.name == name:
                return section
        raise AttributeError(name)

    def to_dict(self) -> dict[str, Any]:
        """Returns the settings as nested dicts of plain values, as a run stores them."""
        # With a source of the user's, `data` also holds its instance, which is not a setting.
        data = DataSettings(**{key: getattr(self.data, key) for key in vars(DataSettings())})
        content = dataclasses.asdict(dataclasses.replace(self, data=data, sections=()))
        del content["sections"]
        return content | {section.name: dict(section.values) for section in self.sections}
