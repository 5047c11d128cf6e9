"""Fits a model to the hardware: precision, attention kernel and the size of a micro-batch."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Callable, Generator, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from data_pipelines import missing
from data_pipelines.batching.batches import Loader, MicroBatch
from data_pipelines.batching.collate import Batch
from data_pipelines.batching.image_patches import PreloadedSplit
from data_pipelines.batching.pipelined import through_pipeline
from data_pipelines.batching.shaping import CostModel, Shape
from data_pipelines.batching.unmasked import UnmaskedLayout, UnmaskedSplit
from data_pipelines.dataset import Index, Split
from data_pipelines.errors import UserError
from mmprompt_jax.config.settings import RuntimeSettings
from mmprompt_jax.engine import hardware as hardware_defaults
from mmprompt_jax.engine.hardware import (
    ACCELERATOR,
    CPU,
    CompilerOptions,
    DeviceProfile,
    Hardware,
)
from mmprompt_jax.engine.kernel_check import kernel_passes
from mmprompt_jax.engine.model import Model
from mmprompt_jax.engine.optimizer import FROZEN, group_of
from mmprompt_jax.models.encoder import PROJECTIONS, EncoderSpec
from mmprompt_jax.models.method import Path
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.pretrained.parts import Params
from mmprompt_jax.runtime import host_memory, processes
from mmprompt_jax.runtime import mesh as meshes

logger = logging.getLogger(__name__)

# The name of a method of `Network`, or a function of `(network, batch, mode)`. It returns a tuple,
# whose first item is the result.
OutputFunction = str | Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Engine:
    """Runs a model on a mesh. It is a static argument of every compiled function."""

    model: Model
    mesh: meshes.AnyMesh
    dtype: Any
    attention: str  # The kernel's name.
    tokens: int  # The most in a micro-batch, on each device.
    accelerated: bool
    compiler_options: CompilerOptions = ()
    padded: bool = False  # Skip no padding: the reference for the fast path.
    packs: bool = True
    scans: bool = False  # Whether alike layers are compiled as one loop.
    preload_limit: int = 0  # The bytes on each device that preloaded training images may take.

    def __str__(self) -> str:
        device = self.mesh.abstract_mesh.abstract_device
        kind = device.device_kind if device else "planned device"
        return (
            f"Running on {self.mesh.size} x {kind} in {jnp.dtype(self.dtype)} with "
            f"{self.attention} attention, micro-batches of up to {self.tokens:,} tokens a device."
        )

    @property
    def profile(self) -> DeviceProfile:
        """The sizes that suit its kind of device."""
        return ACCELERATOR if self.accelerated else CPU

    @functools.cached_property
    def cost_model(self) -> CostModel:
        """What a micro-batch may hold and what it costs, for choosing shapes."""
        profile = self.profile
        encoders = self.model.encoder_costs if self.packs and not self.padded else ()
        return CostModel(
            tokens=self.tokens,
            overhead=profile.overhead,
            devices=self.mesh.size,
            row_tokens=self.model.layout.row_tokens,
            multiple=profile.multiple,
            encoders=encoders,
            blocks=profile.blocks,
            block_overhead=profile.block_overhead,
            attention_slowdown=profile.attention_slowdown,
        )

    @functools.cached_property
    def warm_shapes(self) -> dict[OutputFunction, set[Shape]]:
        """For each output function, the shapes that have been compiled and tried out."""
        return collections.defaultdict(set)

    def for_training(self) -> "Engine":
        """Returns the engine that plans and loads training batches.

        That is this one, unless a method reads the unmasked rows, which no other engine loads. If
        activations are cached, call it on the engine that reads the cache.
        """
        model = self.model
        if not model.reads_unmasked:
            return self
        layout: Any = UnmaskedLayout(model.layout)
        encoder_costs = layout.encoder_costs(model.encoder_costs)
        model = dataclasses.replace(model, layout=layout, encoder_costs=encoder_costs)
        return dataclasses.replace(self, model=model)

    def needs_remat(self, shape: Shape) -> bool:
        """Returns whether the backward pass must recompute each layer, to save memory.

        That is so only for a single example that is over the budget.
        """
        return self.cost_model.device_tokens(shape) > self.tokens

    def apply(
        self, params: Params, batch: Batch, remat: bool = False, method: OutputFunction = "__call__"
    ) -> Any:
        """Runs the model, with dropout if the batch has keys for it."""
        mode = Mode(
            dropout_keys=batch.get("dropout_key"),
            dropout_rate=self.model.dropout,
            dtype=self.dtype,
            attention=self.attention,
            remat=remat,
            padded=self.padded,
            multiple=self.profile.multiple,
            scan=self.scans,
            block_projection_tokens=self.profile.block_projection_tokens,
            trains_projections=self._trains_projections(params),
        )
        mesh = self.mesh.abstract_mesh
        with jax.sharding.use_abstract_mesh(mesh), mode.matmul_precision():
            return self.model.module.apply({"params": params}, batch, mode, method=method)

    def _trains_projections(self, params: Params) -> bool:
        """Returns whether a weight of any of the backbone's key or value projections trains."""
        paths = traverse_util.flatten_dict({"backbone": params.get("backbone", {})})
        projections = (path for path in paths if path[-2] in ("key", "value"))
        return any(group_of(self.model, path) != FROZEN for path in projections)

    def frozen_dtype(self, path: Path, dtype: Any) -> Any:
        """Returns the type in which the devices keep a frozen parameter that has the given one.

        Matrices and the layers' biases are rounded to the working precision once, not in each step.
        """
        is_layer_bias = path[-1] == "bias" and path[-2] in PROJECTIONS
        return self.dtype if path[-1] == "kernel" or is_layer_bias else dtype

    def place_frozen(self, frozen: Params) -> Params:
        """Puts the frozen parameters on the devices."""

        def cast(path: tuple[Any, ...], leaf: np.ndarray) -> np.ndarray:
            return leaf.astype(self.frozen_dtype(path, leaf.dtype), copy=False)

        return meshes.place_state(traverse_util.path_aware_map(cast, frozen), self.mesh)

    def blank(self, shape: Shape, split: Split, training: bool) -> Batch:
        """Returns a micro-batch on the devices that has only padding, to warm a program up with."""
        no_examples = np.zeros(0, int)
        weight = 1.0 if training else 0.0  # Only a micro-batch with a loss weight gets labels.
        micro_batch = MicroBatch(shape, positions=no_examples, cases=no_examples, weight=weight)
        return self._loader(split, training).one(micro_batch)

    def load(
        self, split: Split, micro_batches: Iterable[MicroBatch], training: bool = True
    ) -> Generator[tuple[MicroBatch, Batch], None, None]:
        """Yields micro-batches that are already on their way to the devices."""
        with processes.unshared_errors():
            yield from self._loader(split, training).each(micro_batches)

    def uses_pipeline(self, training: bool) -> bool:
        """Returns whether tf.data reads the examples, as it does for all but scoring on a CPU.

        There NumPy easily keeps ahead of the model, and saves TensorFlow's seconds and memory.
        """
        return training or self.accelerated

    def _loader(self, split: Split, training: bool) -> Loader:
        if isinstance(self.model.layout, UnmaskedLayout):
            split = UnmaskedSplit(through_pipeline(split))
        local_rows = functools.partial(meshes.local_rows, self.mesh)
        place = functools.partial(meshes.place_rows, mesh=self.mesh)
        uses_pipeline = self.uses_pipeline(training)
        return Loader(split, self.model.layout, self.mesh.size, local_rows, place, uses_pipeline)

    def bytes_to_preload(self, index: Index, reads: int) -> int:
        """Returns the size of a split's images if they are to stay on each device, and else 0.

        Preloading them pays if they fit, and if training reads each example more than twice.

        Args:
            index: The index of the split.
            reads: How many examples training will read, with repeats counted.
        """
        if not self.cost_model.encoders or reads <= 2 * len(index):
            return 0
        size = PreloadedSplit.size(self.model.layout, index)
        return size if size <= self.preload_limit else 0

    def preload(self, split: Split, reads: int) -> Split:
        """Returns the split with its images preloaded on every device, if that pays and fits.

        Otherwise it returns the split unchanged. `reads` is as for `bytes_to_preload`.
        """
        size = self.bytes_to_preload(split.index, reads)
        # Each process first joins them in the host's memory, of which they may take a quarter.
        if not size or 4 * size > host_memory.smallest_share():
            return split
        logger.info("Keeping the training images, %.1f GB, on each device.", size / 1e9)
        with processes.unshared_errors():
            return PreloadedSplit.of(
                through_pipeline(split),
                self.model.layout,
                lambda x: meshes.place_copies(x, self.mesh),
            )


def make_engine(model: Model, runtime: RuntimeSettings, mesh: jax.sharding.Mesh) -> Engine:
    """Returns the engine for this job's devices. All hosts of the mesh must call it together.

    With `runtime.attention=auto`, the fused kernel is first tried out on the devices.
    """
    hardware = Hardware.of_device(mesh.local_devices[0])
    engine = configure_engine(model, runtime, mesh, hardware)
    # A host with nothing to try must still hear from the others.
    has_candidate = runtime.attention == "auto" and engine.attention != "plain"
    encoders = _encoders_with_lengths(model) if has_candidate else []
    passes = kernel_passes(engine.attention, encoders, engine.dtype, mesh, engine.compiler_options)
    if passes or not has_candidate:
        return engine
    return configure_engine(model, dataclasses.replace(runtime, attention="plain"), mesh, hardware)


def configure_engine(
    model: Model, runtime: RuntimeSettings, mesh: meshes.AnyMesh, hardware: Hardware
) -> Engine:
    """Fills in the automatic settings for some hardware, which need not be present."""
    if runtime.precision == "auto":
        dtype = jnp.bfloat16 if hardware.has_bfloat16 else jnp.float32
    else:
        dtype = jnp.bfloat16 if runtime.precision == "bfloat16" else jnp.float32
    attention = _attention_kernel(model, runtime.attention, hardware, dtype)
    specs = list(model.module.backbone.encoders.values())
    tokens = hardware.token_budget(specs, dtype, _stored_widths(model, attention))
    return Engine(
        model=model,
        mesh=mesh,
        dtype=dtype,
        attention=attention,
        tokens=runtime.token_budget or tokens,
        accelerated=hardware.platform != "cpu",
        compiler_options=hardware.compiler_options,
        packs=runtime.packing,
        scans=runtime.scan_layers,
        preload_limit=_preload_limit(model, runtime.device_data_gb, hardware),
    )


def _encoder_specs(model: Model) -> dict[str, EncoderSpec]:
    """Returns, by name, the architectures of all the transformers that the model runs."""
    backbone = model.module.backbone
    return {**backbone.packable, **backbone.encoders}


def _encoders_with_lengths(model: Model) -> list[tuple[EncoderSpec, int]]:
    """Returns each of the model's transformers, with the most tokens that its input can have."""
    layout = model.layout
    lengths = {kind.name: kind.tokens(kind.longest) for kind in layout.modalities}
    joint_length = layout.longest(missing.COMPLETE)
    return [(spec, lengths.get(name, joint_length)) for name, spec in _encoder_specs(model).items()]


def _attention_kernel(model: Model, setting: str, hardware: Hardware, dtype: Any) -> str:
    """Returns the kernel that `runtime.attention` means here, and refuses one that cannot run."""
    kernel, specs = hardware.fused_kernel, _encoder_specs(model).values()
    head_widths = [spec.width // spec.heads for spec in specs]
    heads_fit_cudnn = all(width % 8 == 0 and width <= 128 for width in head_widths)
    if kernel == "cudnn" and not (dtype == jnp.bfloat16 and heads_fit_cudnn):
        kernel = None
    if setting == "auto":
        return kernel if kernel and specs else "plain"
    if setting == "cudnn" and kernel != "cudnn":
        raise UserError(
            "runtime.attention=cudnn needs an NVIDIA GPU (Ampere or later), bfloat16, and heads "
            "whose width is a multiple of 8, up to 128."
        )
    if setting == "splash" and kernel != "splash":
        raise UserError(f"runtime.attention=splash needs a TPU, and this is a {hardware.platform}.")
    return setting


def _stored_widths(model: Model, attention: str) -> int:
    """Returns what the backward pass keeps for each token and layer, in multiples of the width."""
    is_deberta = getattr(model.module.backbone, "deberta", None) is not None
    some_layers_are_plain = is_deberta or any(
        not spec.can_fuse_attention(model.dropout > 0, max(spec.windows, default=0))
        for spec in _encoder_specs(model).values()
    )
    if attention == "plain" or some_layers_are_plain:
        return hardware_defaults.STORED_WIDTHS_PLAIN
    if model.trains_backbone:
        return hardware_defaults.STORED_WIDTHS_FUSED_FINE_TUNING
    return hardware_defaults.STORED_WIDTHS_FUSED


def _preload_limit(model: Model, device_data_gb: float | None, hardware: Hardware) -> int:
    """Returns the bytes of each device's memory that preloaded training images may take.

    By default that is a quarter of the memory, less what the backbone's weights take.
    """
    if device_data_gb is not None:
        return int(device_data_gb * 1e9)
    if hardware.platform == "cpu":  # It has no copy to save.
        return 0
    weights = sum(
        spec.depth * spec.width * (4 * spec.width + 2 * spec.mlp_width)
        for spec in model.module.backbone.packable.values()
    )
    bytes_per_weight = 16 if model.trains_backbone else 4  # With a gradient and Adam's moments.
    return hardware.memory_bytes // 4 - weights * bytes_per_weight
