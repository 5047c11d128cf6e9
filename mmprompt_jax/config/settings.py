"""Every config key with its default. `data.*` is in `data_pipelines.settings`."""

import dataclasses
from typing import Annotated, Literal, NamedTuple

from data_pipelines.errors import UserError
from data_pipelines.settings import DataSettings


class Range(NamedTuple):
    """The values that a number may take, both ends included."""

    low: float
    high: float = float("inf")


Count = Annotated[int, Range(1)]
Natural = Annotated[int, Range(0)]
Amount = Annotated[float, Range(0)]
Share = Annotated[float, Range(0, 1)]


def _layers(section: str, first: int, last: int | None, depth: int, highest: int) -> range:
    last = max(depth // 2 - 1, 0) if last is None else last
    if not first <= last <= highest:
        raise UserError(
            f"{section}.first_layer={first} to {section}.last_layer={last} is not a range "
            f"of this backbone's usable layers, which run from 0 to {highest}."
        )
    return range(first, last + 1)


@dataclasses.dataclass(frozen=True)
class BackboneSettings:
    name: str = "dandelin/vilt-b32-mlm"  # A joint model: a hub id, a folder or a .ckpt file.
    text: str = ""  # Or two towers, each a hub id or a folder.
    image: str = ""
    tokenizer: str = ""  # Only if it is not the backbone's own.
    dropout: Annotated[float, Range(0, 0.9)] = 0.1  # Stays on while frozen, as in the paper.
    trainable: bool = False  # Full fine-tuning.
    # What ViLT sees for an absent image: a white square, a white image of the hidden one's size
    # (the authors' rule, which leaks the aspect ratio), or no image tokens at all.
    absent_image: Literal["white", "original_size", "omit"] = "white"

    def __post_init__(self) -> None:
        towers = [tower for tower in (self.text, self.image) if tower]
        if len(towers) != (0 if self.name else 2):
            raise UserError(
                "Set either backbone.name, or both backbone.text and backbone.image, "
                "and leave the other empty."
            )


@dataclasses.dataclass(frozen=True)
class PromptSettings:
    kind: Literal["input", "attention", "none"] = "input"
    length: Annotated[int, Range(1, 512)] = 16
    first_layer: Natural = 0  # Layers count from 0, and both ends are included.
    last_layer: Natural | None = None  # By default the end of the first half.
    start: Literal["paper", "normal"] = "paper"  # Zeros with a row of ones, or normal(0, 0.02).
    # A prompt for each case, as in the paper; for each modality, summed; or a pool to choose from.
    sharing: Literal["case", "modality", "pool"] = "case"
    orthogonality: Amount = 1.0  # The weight of the loss that keeps modalities' prompts apart.
    pool_size: Annotated[int, Range(1, 1024)] = 12
    pool_picks: Count = 4  # Entries that an example takes. Together they have `length` rows.

    def __post_init__(self) -> None:
        if self.sharing != "pool" or self.kind == "none":
            return
        unit = self.pool_picks * (2 if self.kind == "attention" else 1)
        if self.pool_picks > self.pool_size or self.length % unit:
            raise UserError(
                f"With prompt.pool_picks={self.pool_picks}, prompt.pool_size must be at least "
                f"that, and prompt.length a multiple of {unit}."
            )

    def layers(self, depth: int) -> range:
        return _layers("prompt", self.first_layer, self.last_layer, depth, highest=depth - 1)


@dataclasses.dataclass(frozen=True)
class QuerySettings:
    """Querying as Prompt, which applies where there is a `data.template`."""

    # The resampler's form; or the baselines, which make each frame a token or ignore them all.
    kind: Literal["linear", "attention", "concat", "none"] = "linear"
    length: Annotated[int, Range(1, 64)] = 1  # Prompt rows for each modality.
    first_layer: Natural = 0  # The layers with a resampler, both ends included.
    last_layer: Natural | None = None  # By default the end of the first half.
    gate_start: Annotated[float, Range(0, 3)] = 0.0  # Before its tanh. At 0 it hides the features.
    frame_positions: bool = False  # Lets the model see the order of the frames.
    adapter_factor: Natural = 8  # The width over that of an adapter; 0 for no adapters.
    standardize: Literal["auto", "always", "never"] = "auto"  # auto: where the scale needs it.

    def layers(self, depth: int) -> range:
        """The last layer is ruled out, since the text reads a resampler's result in the next."""
        return _layers("query", self.first_layer, self.last_layer, depth, highest=depth - 2)


@dataclasses.dataclass(frozen=True)
class LoraSettings:
    rank: Annotated[int, Range(0, 1024)] = 0  # 0 for no LoRA. It trains with `optimizer.adapters`.
    alpha: Amount = 8.0  # The addition is scaled by alpha / rank.


@dataclasses.dataclass(frozen=True)
class LossSettings:
    balance: Share = 0.0  # The power of a class's rarity that weights it. At 1 all weigh the same.


@dataclasses.dataclass(frozen=True)
class CalibrationSettings:
    """Fitted on validation once training has ended."""

    thresholds: bool = False  # For each class, where an example can have several.
    temperatures: bool = False  # For each case.


@dataclasses.dataclass(frozen=True)
class HeadSettings:
    enlarged: bool = False  # Widen the head by as many parameters as `prompt.*` describes.


@dataclasses.dataclass(frozen=True)
class MissingRule:
    type: str = "both"  # The modality that items lose, or "both" for equal shares of each case.
    rate: Share = 0.7  # The share of complete items that lose something.


@dataclasses.dataclass(frozen=True)
class MissingSettings:
    train: MissingRule = MissingRule()
    val: MissingRule = MissingRule()
    test: MissingRule = MissingRule()
    resample: bool = False  # Complete training items draw a new case in every epoch.
    tables: str = ""  # A folder of the authors' stored missing tables, used in place of draws.


@dataclasses.dataclass(frozen=True)
class TrainSettings:
    epochs: Count = 20
    batch_size: Count = 256  # Global and exact, whatever the devices.
    max_steps: Natural = 0  # If not 0, the schedule ends here when the epochs would run longer.
    validations_per_epoch: Count = 5
    test: bool = True  # Score the best checkpoint on test at the end.


@dataclasses.dataclass(frozen=True)
class GroupSettings:
    learning_rate: Amount = 1e-2
    weight_decay: Amount = 0.02  # On everything but biases.


@dataclasses.dataclass(frozen=True)
class OptimizerSettings:
    """AdamW with linear warm-up and linear decay."""

    prompts: GroupSettings = GroupSettings()
    head: GroupSettings = GroupSettings()
    adapters: GroupSettings = GroupSettings(learning_rate=1e-3)
    backbone: GroupSettings = GroupSettings(learning_rate=1e-4)
    warmup: Share = 0.1  # Of all steps.
    beta1: Annotated[float, Range(0, 0.99999)] = 0.9
    beta2: Annotated[float, Range(0, 0.99999)] = 0.98
    epsilon: Amount = 1e-8
    clip_norm: Amount = 0.0  # 0 does not clip.


@dataclasses.dataclass(frozen=True)
class RuntimeSettings:
    """How a run is carried out, not what it computes. These may change when it resumes."""

    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # bfloat16 on accelerators.
    attention: Literal["auto", "plain", "cudnn", "splash"] = "auto"
    token_budget: Natural = 0  # Tokens of a micro-batch on each device; 0 fits it to the memory.
    max_shapes: Count = 8  # Micro-batch shapes to compile for training.
    fsdp: Count = 1  # Devices that share one copy of the backbone.
    checkpoint_steps: Natural = 0  # 0 saves by time and on a new best score only.
    checkpoint_seconds: Amount = 600.0  # 0 never saves by time.
    compilation_cache: bool = True


@dataclasses.dataclass(frozen=True)
class Settings:
    seed: Annotated[int, Range(0, 2**31 - 1)] = 0
    data: DataSettings = dataclasses.field(default_factory=DataSettings)
    backbone: BackboneSettings = BackboneSettings()
    prompt: PromptSettings = PromptSettings()
    query: QuerySettings = QuerySettings()
    lora: LoraSettings = LoraSettings()
    head: HeadSettings = HeadSettings()
    loss: LossSettings = LossSettings()
    calibration: CalibrationSettings = CalibrationSettings()
    missing: MissingSettings = MissingSettings()
    train: TrainSettings = TrainSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    runtime: RuntimeSettings = RuntimeSettings()

    def __post_init__(self) -> None:
        if self.data.template and self.head.enlarged:
            raise UserError("head.enlarged is for image-text models, so not with data.template.")
        if not self.data.template and self.query != QuerySettings():
            raise UserError("query.* needs a data.template. Start from --config=qap/table.")
        if self.head.enlarged and self.prompt.kind != "none":
            raise UserError("head.enlarged replaces the prompts: set prompt.kind=none with it.")
