"""Opens a run's best checkpoint, with the backbone that it was trained on."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import tokenizers

from data_pipelines.errors import UserError
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.store import prepare
from mmprompt_jax.config import Settings, defaults, schema, sections
from mmprompt_jax.engine import assemble, auxiliary, frozen_towers
from mmprompt_jax.engine.engine import Engine, make_engine
from mmprompt_jax.engine.optimizer import merge_params, split_params
from mmprompt_jax.engine.resources import Pretrained, Resources
from mmprompt_jax.models.method import remembers
from mmprompt_jax.pretrained.parts import Params
from mmprompt_jax.runs import memories
from mmprompt_jax.runs.calibration import Calibration
from mmprompt_jax.runs.checkpoints import Checkpoints, checkpoint_id
from mmprompt_jax.runs.folder import (
    BACKBONE,
    CODE_FOLDER,
    TOKENIZER,
    Manifest,
    RunFolder,
    may_change,
    with_absolute_paths,
)
from mmprompt_jax.runtime import mesh
from mmprompt_jax.tasks.balance import class_weights

# The settings under `data` that shape the model, and so cannot change once it is trained.
_MODEL_DATA_KEYS = (
    "data.max_text_length",
    "data.image_size",
    "data.template",
    "data.frames",
    "data.inputs",
    "data.decimal",
    "data.categories",
)


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    """Holds all that is needed to score or predict with a run's best checkpoint."""

    folder: RunFolder
    manifest: Manifest
    engine: Engine
    params: Params  # Frozen and trained, on the devices.
    step: int  # The step of the checkpoint.
    preprocessor: Preprocessor
    calibration: Calibration | None = None

    @functools.cached_property
    def checkpoint(self) -> str:
        """Returns the id of the trained parameters, with which results are marked."""
        trained, _ = split_params(self.engine.model, self.params)
        return checkpoint_id(self.step, trained)


def read_manifest(
    folder: RunFolder, overrides: Mapping[str, Any], trust_code: bool | None = False
) -> Manifest:
    """Returns a run's manifest, with its settings adjusted for using the run here and now.

    Args:
        folder: The run's folder.
        overrides: Settings by dotted key. They may say where things are, what data to use and how
            to run, but may not change the model.
        trust_code: Whether code of the user's that the run names may be imported. With None the
            run is only described, so that its code is neither checked nor imported.
    """
    manifest = folder.read_manifest()
    values = schema.values_of(manifest.settings)
    if trust_code is not None:
        code_folders = {key: path for key, path in overrides.items() if key.endswith(CODE_FOLDER)}
        sections.import_user_code(
            with_absolute_paths(schema.to_settings(values | code_folders)), trust_code
        )

    is_imported = manifest.data_fingerprint is None
    overrides = schema.checked(overrides, values)
    for key, value in overrides.items():
        is_allowed = _may_override(key, is_imported) or _names_checked_model(key, manifest.settings)
        if not is_allowed and value != values[key]:
            raise UserError(f"{key} is part of the trained model, and cannot be changed now.")
    # How the run was trained on its devices says nothing about the ones here.
    values = {key: value for key, value in values.items() if not key.startswith("runtime.")}
    if is_imported:
        values["backbone.name"] = str(folder.path / BACKBONE)
    return dataclasses.replace(manifest, settings=schema.to_settings({**values, **overrides}))


def _may_override(key: str, is_imported: bool) -> bool:
    """Returns whether a setting may be changed for scoring or predicting with a trained run."""
    if key == "backbone.absent_image":
        # The authors' rule for it suits their scores, and ours suits `predict`.
        return is_imported
    if key.startswith(("data.", "missing.")):
        return key not in _MODEL_DATA_KEYS
    return may_change(key)


def _names_checked_model(key: str, settings: Settings) -> bool:
    """Returns whether a key names a consulted model whose fingerprint the run's memories hold."""
    # The user's classes may not have been imported.
    methods = sections.methods(settings, {key.partition(".")[0]} & defaults.METHODS.keys())
    with_memory = [(section, method) for section, method in methods if remembers(method)]
    return key in auxiliary.consulted_models(with_memory).values()


def pretrained_of(
    folder: RunFolder, manifest: Manifest, settings: Settings, resources: Resources
) -> Pretrained:
    """Returns the backbone that `settings` name, with the commits and rules of a stored run."""
    pretrained = resources.pretrained(settings, manifest.backbone)
    fingerprint = functools.partial(memories.consulted_fingerprint, folder)
    auxiliary.recover_commit(sections.methods(settings), pretrained.backbone.revisions, fingerprint)
    return pretrained


def open_run(
    folder: RunFolder,
    manifest: Manifest,
    resources: Resources,
    devices: Sequence[Any] | None = None,
) -> TrainedRun:
    """Rebuilds a run's model, and puts its backbone and its best checkpoint on the devices.

    Args:
        folder: The run's folder.
        manifest: The result of `read_manifest` for it.
        resources: Loads the backbone, and keeps it for other runs.
        devices: The devices to use; by default, all.
    """
    settings = manifest.settings
    if not folder.has_checkpoint():
        raise UserError(f"{folder.path} has no checkpoint yet.")
    manifest = _with_class_weights(manifest)
    pretrained = pretrained_of(folder, manifest, settings, resources)
    check_backbone(manifest, pretrained, folder)
    tokenizer = read_tokenizer(folder)
    model = assemble.assemble(
        settings,
        pretrained.backbone,
        tokenizer,
        manifest.task,
        manifest.modalities,
        manifest.features,
        manifest.data_rules,
    )
    engine = make_engine(model, settings.runtime, mesh.make_mesh(settings.runtime.fsdp, devices))

    initialise = frozen_towers.left_out(model).initialise
    shapes, _ = split_params(model, jax.eval_shape(lambda: initialise(jax.random.key(0))))
    with contextlib.closing(Checkpoints(folder, writable=False)) as checkpoints:
        step, trained = checkpoints.best(mesh.placed_shapes(shapes, engine.mesh))
    remembered = mesh.place_state(memories.load(folder, model), engine.mesh)
    params = merge_params(resources.frozen(engine, pretrained), trained, remembered)
    preprocessor = dataclasses.replace(
        pretrained.preprocessor(tokenizer), rules=manifest.data_rules
    )
    return TrainedRun(
        folder, manifest, engine, params, step, preprocessor, Calibration.load(folder)
    )


def _with_class_weights(manifest: Manifest) -> Manifest:
    """Returns the manifest with its class weights worked out again, if it failed to record them.

    The oldest runs did not record them. This succeeds only while their prepared data is there.
    """
    balance = manifest.settings.loss.balance
    if not balance or manifest.class_weights:
        return manifest
    dataset = prepare.find(manifest.settings.data, manifest.data_fingerprint)
    if dataset is None:
        return manifest
    labels = dataset.splits["train"].index.labels
    assert labels is not None
    weights = class_weights(manifest.task, labels, balance)
    return dataclasses.replace(manifest, class_weights=weights)


def read_tokenizer(folder: RunFolder) -> tokenizers.Tokenizer:
    """Returns the copy of its tokenizer that a run keeps."""
    try:
        return tokenizers.Tokenizer.from_buffer((folder.path / TOKENIZER).read_bytes())
    except ValueError as error:
        raise UserError(f"{folder.path / TOKENIZER} is damaged: {error}") from None


def check_backbone(manifest: Manifest, pretrained: Pretrained, folder: RunFolder) -> None:
    """Raises unless the pretrained weights are those that the run was trained on."""
    if pretrained.fingerprint != manifest.backbone_fingerprint:
        raise UserError(
            f"The run in {folder.path} was trained on another backbone: its fingerprint is "
            f"{manifest.backbone_fingerprint[:12]}, and that of the one given is "
            f"{pretrained.fingerprint[:12]}. Say where the original is with "
            "--config.backbone.name, or with .text, .image and .audio for towers: a folder, or "
            "MODEL@COMMIT for an earlier commit on the hub."
        )
