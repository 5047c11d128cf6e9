"""The names under which `export.json` stores classes and their fields.

The strings here belong to the file format and never change, so the classes and their fields can be
renamed freely. The table is also the list of all that opening an export can construct.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from data_pipelines.batching.auxiliary_inputs import AuxiliaryInputsCollator
from data_pipelines.batching.collate import Collator
from data_pipelines.batching.square_collator import SquareImageCollator
from data_pipelines.batching.vilt_collator import ViltCollator
from data_pipelines.dataset import DataRules, FeatureSpec, Task
from data_pipelines.modalities.audio import Audio
from data_pipelines.modalities.features import Features
from data_pipelines.modalities.images import ImageModality, ImageRule
from data_pipelines.modalities.placeholders import ImageOrWhite, TextOrEmpty
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.modalities.table import TableModality
from data_pipelines.modalities.text import TemplatedText, Text
from data_pipelines.modalities.video import Video
from data_pipelines.settings import Columns, DataSettings
from mmprompt_jax.prediction.description import ModelDescription
from mmprompt_jax.prediction.tower_reuse import TowerReuse
from mmprompt_jax.runs.calibration import Calibration


@dataclasses.dataclass(frozen=True)
class StoredClass:
    """Describes how the instances of one dataclass are stored.

    Attributes:
        name: The name of the class in the file.
        python_class: The dataclass. If it has several entries, the first that `stores` an instance
            is the one written.
        keys: The names of its fields in the file, separated by spaces.
        renamed: For each key that differs from its field's name in Python, that name.
        build: Makes the instance from the stored fields, given by their Python names. It is needed
            only where the constructor does not take exactly those.
        implied: The values of the fields that are not stored, since the name implies them.
    """

    name: str
    python_class: type
    keys: str
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    build: Callable[..., Any] | None = None
    implied: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def stores(self, instance: Any) -> bool:
        """Returns whether an instance can be written under this name."""
        return type(instance) is self.python_class and all(
            getattr(instance, field_name) == value for field_name, value in self.implied.items()
        )

    @property
    def field_names(self) -> dict[str, str]:
        """Maps each key in the file to the name of its field in Python."""
        return {key: self.renamed.get(key, key) for key in self.keys.split()}


def _image_rule(**fields: Any) -> ImageRule:
    """Returns a stored rule for resizing. Format 1 has the one filter it knows as a kind."""
    if fields["kind"] == "square_bilinear":
        fields |= {"kind": "square", "resampling": "bilinear"}
    return ImageRule(**fields)


_LAYOUT_KEYS = "modalities added_tokens skipped candidates standardized"
_JOINT_LAYOUT_KEYS = f"{_LAYOUT_KEYS} image_rule empty_text absent_image"
_TEXT_KEYS = "name spec tokenizer limit is_filled encoded_length prefix"
_FEATURES_KEYS = "name spec frames standardized"

STORED_CLASSES = (
    # The model and its task.
    StoredClass(
        "Description",
        ModelDescription,
        "task data preprocessor layout lengths features class_weights calibration untrained_cases",
    ),
    StoredClass("Task", Task, "kind classes metric centre spread"),
    StoredClass(
        "Calibration",
        Calibration,
        "temperatures thresholds unweighted_temperatures checkpoint class_weights",
    ),
    StoredClass("TowerReuse", TowerReuse, "inputs widths unread skipped lengths tower_lengths"),
    # How rows are read.
    StoredClass(
        "DataSettings",
        DataSettings,
        "name path cache_dir max_text_length max_unknown_share image_size inputs decimal "
        "categories columns encoding missing_markers task label_separator allow_similar_labels "
        "bad_rows val_share test_share split_seed plots memes_val memes_test workers template "
        "features frames folds fold",
    ),
    StoredClass("Columns", Columns, "id image text label split group time weight"),
    StoredClass(
        "DataRules", DataRules, "version white_level fitted label_type inherits_unit_features"
    ),
    StoredClass("Preprocessor", Preprocessor, "modalities rules"),
    StoredClass("FeatureSpec", FeatureSpec, "name frames mean std"),
    StoredClass("ImageRule", ImageRule, "kind size patch resampling", build=_image_rule),
    # The kinds of input.
    StoredClass("Text", Text, _TEXT_KEYS),
    StoredClass("TextOrEmpty", TextOrEmpty, _TEXT_KEYS),
    StoredClass("WordedText", TemplatedText, f"{_TEXT_KEYS} pattern candidates"),
    StoredClass("Picture", ImageModality, "name spec rule"),
    StoredClass("PictureOrWhite", ImageOrWhite, "name spec rule"),
    StoredClass("Audio", Audio, "name spec"),
    StoredClass("Video", Video, "name spec rule frames"),
    StoredClass("Table", TableModality, "name spec columns decimal categories"),
    StoredClass("Features", Features, _FEATURES_KEYS, implied={"from_template": True}),
    StoredClass("NamedFeatures", Features, _FEATURES_KEYS, implied={"from_template": False}),
    # How examples are collated into batches.
    StoredClass("Layout", Collator, _LAYOUT_KEYS),
    StoredClass("ViltLayout", ViltCollator, _JOINT_LAYOUT_KEYS),
    StoredClass("SquareLayout", SquareImageCollator, _JOINT_LAYOUT_KEYS),
    StoredClass("SecondInputs", AuxiliaryInputsCollator, "within text image"),
)
