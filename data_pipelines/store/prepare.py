"""From a dataset as downloaded to one that training can read: built once, then only opened."""

import collections
import dataclasses
import functools
import logging

from etils import epath

from data_pipelines.errors import UserError
from data_pipelines.formats import files
from data_pipelines.modalities import feature_files
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.settings import DataSettings, cache_root
from data_pipelines.sources import demo, table, templated
from data_pipelines.sources.benchmarks import food101, hateful_memes, mmimdb
from data_pipelines.sources.rows import BadRows, Source
from data_pipelines.store import cache, overview, stored, survey
from data_pipelines.store.overview import summarize
from data_pipelines.store.tally import Tally

__all__ = ["check", "prepare", "summarize", "unlabelled_help"]

logger = logging.getLogger(__name__)

# Raise it when the same files give other rows or splits, so that they are read again.
_READING_RULES = 2


def check(settings: DataSettings) -> tuple[str, ...]:
    """Returns the modalities, or fails at once if the path does not hold the named kind of data."""
    return _open_source(settings).modalities


def prepare(settings: DataSettings, preprocessor: Preprocessor) -> stored.StoredDataset:
    source = _open_source(settings)
    store = cache.Cache(files.resolve(settings.cache_dir or f"{cache_root()}/data"))
    # These two cannot change the result.
    essential = dataclasses.replace(settings, cache_dir="", workers=0)
    descriptions = [part.description for part in source.parts.values()]
    request = cache.key_of(
        stored.FORMAT_VERSION,
        _READING_RULES,
        essential,
        preprocessor.fingerprint,
        descriptions,
        *map(str, source.files),
    )
    try:
        folder = store.recall(request) or _find_or_build(
            store, request, source, settings, preprocessor
        )
    except OSError as error:
        raise UserError(
            f"Prepared data cannot be kept in {store.root}: {error.strerror or error}. "
            "Make room there, or choose another folder with data.cache_dir."
        ) from None
    dataset = stored.open_dataset(folder)
    for note in [*dataset.manifest.notes, *overview.warnings(dataset, named=3)]:
        logger.info("%s", note)
    if settings.template and settings.features == "auto" and not dataset.features:
        logger.warning(
            "There are no features beside the tables, so the model gets only the text. Each "
            "modality's are %s. If that is intended, set data.features to nothing.",
            feature_files.FORMS,
        )
    return dataset


def unlabelled_help(settings: DataSettings, split: str) -> str:
    """Explains why a split cannot be scored, and what to do instead."""
    advice = (
        hateful_memes.WHERE_LABELS_ARE
        if settings.name == "hateful_memes"
        else f"To score it, fill in its {settings.columns.label!r} column."
    )
    return f"The {split} split has no labels, so it can be predicted but not scored. {advice}"


def _open_source(settings: DataSettings) -> Source:
    if settings.name == "demo":
        return demo.source(settings)
    if not settings.path:
        raise UserError("Say where the data is, with --config.data.path=FOLDER.")
    path = files.resolve(settings.path)
    with files.reading(path):
        if not path.exists():
            raise UserError(f"data.path is {path}, which does not exist.")
        match settings.name:
            case "mmimdb":
                return mmimdb.source(settings)
            case "food101":
                return food101.source(settings)
            case "hateful_memes":
                return hateful_memes.source(settings)
        return templated.source(settings) if settings.template else table.source(settings)


def _find_or_build(
    store: cache.Cache,
    request: str,
    source: Source,
    settings: DataSettings,
    preprocessor: Preprocessor,
) -> epath.Path:
    bad_rows = BadRows(settings.bad_rows)
    plan = survey.survey(source, settings, bad_rows)
    tallies = {
        split: Tally(plan, split, preprocessor, bad_rows, settings.workers) for split in plan.splits
    }
    if bad_rows.fatal or (plan.has_unreadable_images and settings.bad_rows == "error"):
        logger.info("Some rows are bad. Checking the others, so as to list them all.")
        for tally in tallies.values():
            collections.deque(tally.examples(), maxlen=0)
        raise UserError("The data changed while it was being prepared. Run again.")
    key = cache.key_of(
        plan.digest(), preprocessor.fingerprint, settings.bad_rows, *bad_rows.messages
    )
    name = f"{settings.name}-v{stored.FORMAT_VERSION}-{key}"
    folder = store.find(name) or store.create(
        name, functools.partial(_build, plan, tallies, preprocessor, bad_rows)
    )
    store.remember(request, name, plan.stamps)
    return folder


def _build(
    plan: survey.Plan,
    tallies: dict[str, Tally],
    preprocessor: Preprocessor,
    bad_rows: BadRows,
    scratch: epath.Path,
) -> epath.Path:
    from data_pipelines.store import builder

    examples = {split: tally.examples for split, tally in tallies.items()}
    folder, located = builder.write(plan.task, examples, scratch)
    for split, tally in tallies.items():
        stored.save_index(folder, split, tally.index(), located[split])
    feature_names = plan.modalities[1:] if preprocessor.template else ()
    manifest = stored.Manifest(
        task=plan.task,
        modalities=plan.modalities,
        fingerprint=cache.key_of(plan.task, *(tally.digest() for tally in tallies.values())),
        sources={name: split.description for name, split in plan.splits.items()},
        cut_texts={split: tally.cut_texts for split, tally in tallies.items()},
        notes=plan.notes,
        drawn=[name for name, split in plan.splits.items() if split.drawn],
        overlaps=overview.find_overlaps({split: tally.entries for split, tally in tallies.items()}),
        bad_rows=list(bad_rows.messages),
        features=tallies["train"].feature_specs(feature_names),
    )
    stored.save_manifest(folder, manifest)
    return folder
