"""The class of each kind of input."""

from data_pipelines.modalities.audio import Audio
from data_pipelines.modalities.feature_files import NamedFeatures
from data_pipelines.modalities.images import Picture
from data_pipelines.modalities.kind import Modality
from data_pipelines.modalities.table import Table
from data_pipelines.modalities.text import Text
from data_pipelines.modalities.video import Video

KINDS: dict[str, type[Modality]] = {
    "text": Text,
    "image": Picture,
    "audio": Audio,
    "video": Video,
    "table": Table,
    "features": NamedFeatures,
}
