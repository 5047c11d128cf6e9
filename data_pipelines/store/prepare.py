"""Turns a dataset as downloaded into one that training can read. It is built only once."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

from etils import epath

from data_pipelines.dataset import FULL_WHITE, RULES_VERSION, DataRules, Task
from data_pipelines.errors import UserError
from data_pipelines.formats import files
from data_pipelines.modalities import feature_files
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.reading import open_source
from data_pipelines.settings import DataSettings, cache_root
from data_pipelines.sources import labels
from data_pipelines.sources.benchmarks import hateful_memes
from data_pipelines.sources.rows import BadRows, OpenedSource
from data_pipelines.store import cache, folds, overview, stored, survey, version_1
from data_pipelines.store.overview import summarize
from data_pipelines.store.tally import Tally, content_keys

__all__ = ["check", "find", "open_source", "prepare", "summarize", "task_of", "unlabelled_help"]

logger = logging.getLogger(__name__)


def check(settings: DataSettings) -> tuple[str, ...]:
    """Returns the modalities, or fails at once if the path does not hold the named kind of data."""
    names = [modality.name for modality in settings.modalities]
    return (*names, *open_source(settings).features)


def task_of(settings: DataSettings) -> Task:
    """Returns the task that the training labels imply, without decoding any input."""
    source = open_source(settings)
    if source.task:
        return source.task
    if settings.folds:
        source = folds.pooled(source)
    known = [row.labels for row in source.rows("train") if row.labels and not row.problem]
    placeholders = labels.placeholders({name for names in known for name in names}, settings)
    known = [names for names in known if not placeholders.issuperset(names)]
    # What only newer rules refuse is left to `prepare`, which knows the version of the run's rules.
    return labels.infer_task(known, source.splits["train"], settings, version=2)


def prepare(
    settings: DataSettings, preprocessor: Preprocessor, scored: tuple[str, Task] | None = None
) -> stored.StoredDataset:
    """Opens the prepared form of a dataset, and builds it first if it is not in the cache.

    Args:
        settings: The `data.*` settings.
        preprocessor: How the model's inputs are tokenized and resized, and the rules of the run if
            it has already begun.
        scored: If given, only this split is prepared, with the labels of this task, and no split
            is drawn.

    Raises:
        UserError: If the data cannot be used, or cannot be stored.
    """
    version = preprocessor.rules.version if preprocessor.rules else RULES_VERSION
    is_version_1 = version == 1
    if scored:  # Rows that are only scored need no weights, and are not divided.
        columns = dataclasses.replace(settings.columns, weight="")
        settings = dataclasses.replace(settings, columns=columns, folds=0, fold=0)
    # These two settings cannot change the result. The `repr` of the others finds a receipt.
    essential = dataclasses.replace(settings, cache_dir="", workers=0)
    # A table that is scored for a run of version 1 has its receipt under version 2.
    settings_key: tuple[object, ...] = (max(version, 2), (essential, scored))
    if is_version_1 and not scored:
        settings_key = version_1.READING_RULES, version_1.as_in_receipts(essential)
    if is_version_1:
        settings = version_1.reading(settings)
    source = open_source(settings, version)
    store = _cache(settings)
    preprocessor = preprocessor.with_features(dict.fromkeys(source.features), settings.frames)

    def receipt_key(preprocessor: Preprocessor) -> str:
        source_key = list(source.splits.values()), *map(str, source.files)
        fingerprint = preprocessor.fingerprint
        return cache.key_of(stored.NAMING_VERSION, *settings_key, fingerprint, *source_key)

    try:
        folder, findings = store.recall(receipt_key(preprocessor)) or _find_or_build(
            store, receipt_key, source, settings, preprocessor, scored
        )
    except OSError as error:
        raise UserError(
            f"Prepared data cannot be kept in {store.root}: {error.strerror or error}. "
            "Make room there, or choose another folder with data.cache_dir."
        ) from None
    dataset = stored.open_dataset(folder)
    dataset = dataclasses.replace(
        dataset,
        rules=DataRules(**findings.get("rules", {})),
        notes=(*findings.get("notes", ()), *source.unread, *dataset.notes),
        has_questions="question" in settings.slots,
    )
    _log_notes(dataset, settings, is_version_1)
    if version >= 3 and settings.inputs and not scored:
        _require_every_input(dataset)
    return dataset


def _require_every_input(dataset: stored.StoredDataset) -> None:
    """Raises a `UserError` if one of the inputs is missing in every training row."""
    cases = dataset.splits["train"].index.cases
    for bit, name in enumerate(dataset.modalities):
        if (cases >> bit & 1).all():
            raise UserError(
                f"No training row has {name}, so nothing can be learned from it. Fill in its "
                "column, or take it out of data.inputs."
            )


def _log_notes(dataset: stored.StoredDataset, settings: DataSettings, is_version_1: bool) -> None:
    """Tells the user what was chosen for them, and what in the data deserves a look."""
    for note in [*dataset.notes, *overview.warnings(dataset, named=3)]:
        logger.info("%s", note)
    if is_version_1 and dataset.drawn:
        logger.info(
            "This run keeps the splits that an earlier release drew for it, which may part rows "
            "that share a text or pixels. A run in a new workdir keeps such rows together."
        )
    if settings.finds_features and settings.features == "auto" and not dataset.features:
        logger.warning(
            "There are no features beside the tables, so the model gets only the text. Each "
            "modality's are %s. If that is intended, set data.features to nothing.",
            feature_files.FORMS,
        )


def find(settings: DataSettings, fingerprint: str | None) -> stored.StoredDataset | None:
    """Opens the prepared dataset with this fingerprint, if any, without reading its source.

    It may have been prepared for any backbone.
    """
    for folder in _cache(settings).folders(_prefix(settings)):
        with contextlib.suppress(UserError):  # A damaged folder may be anyone's.
            if files.read_json_object(folder / stored.MANIFEST).get("fingerprint") == fingerprint:
                return stored.open_dataset(folder)
    return None


def unlabelled_help(settings: DataSettings, split: str) -> str:
    """Explains why a split cannot be scored, and what to do instead."""
    advice = (
        hateful_memes.WHERE_LABELS_ARE
        if settings.name == "hateful_memes"
        else f"To score it, fill in its {settings.columns.label!r} column."
    )
    return f"The {split} split has no labels, so it can be predicted but not scored. {advice}"


def _prefix(settings: DataSettings) -> str:
    """Returns how the names of this kind of dataset's folders begin, such as "mmimdb-v1-"."""
    return f"{settings.name.rpartition(':')[2]}-v{stored.NAMING_VERSION}-"


def _cache(settings: DataSettings) -> cache.Cache:
    """Returns the cache in `data.cache_dir`, or else the default one."""
    return cache.Cache(files.resolve(settings.cache_dir or f"{cache_root()}/data"))


def _find_or_build(
    store: cache.Cache,
    receipt_key: Callable[[Preprocessor], str],
    source: OpenedSource,
    settings: DataSettings,
    preprocessor: Preprocessor,
    scored: tuple[str, Task] | None,
) -> tuple[epath.Path, dict[str, Any]]:
    """Hashes the source's rows, builds their dataset unless it exists, and leaves receipts.

    Returns:
        The dataset's folder, and the findings that its receipts keep: the rules and some notes.
    """
    bad_rows = BadRows(settings.bad_rows)
    plan = survey.survey(source, settings, preprocessor, bad_rows, scored)
    # These are kept out of the folder's name, so that equal rows and splits are stored once.
    findings = {"rules": dataclasses.asdict(plan.rules), "notes": source.notes()}
    # Versions 1 and 2 differ in which rows there are, but encode a row alike and so share folders.
    encoding_version = 1 if plan.rules.version == 2 else plan.rules.version
    encoding_rules = dataclasses.replace(plan.rules, version=encoding_version)
    encoder = dataclasses.replace(preprocessor, rules=encoding_rules)
    tallies = {name: Tally(plan, name, encoder, bad_rows, settings.workers) for name in plan.splits}
    if bad_rows.fatal or (plan.scanner.unreadable and settings.bad_rows == "error"):
        logger.info("Some rows are bad. Checking the others, so as to list them all.")
        for tally in tallies.values():
            for _ in tally.examples():  # The last split raises the error that lists them.
                pass
        raise UserError("The data changed while it was being prepared. Run again.")
    encoding_key = encoder.fingerprint + source.key, settings.bad_rows, *bad_rows.messages
    name = _prefix(settings) + cache.key_of(plan.digest(), *encoding_key)
    folder = store.find(name) or store.create(
        name, functools.partial(_build, plan, tallies, encoder, bad_rows)
    )
    if source.files:
        # A new run will ask a second time, with the rules that it then has.
        for asking in (preprocessor, dataclasses.replace(preprocessor, rules=plan.rules)):
            store.remember(receipt_key(asking), name, plan.scanner.stamps, findings)
    return folder, findings


def _build(
    plan: survey.Plan,
    tallies: dict[str, Tally],
    preprocessor: Preprocessor,
    bad_rows: BadRows,
    scratch: epath.Path,
) -> epath.Path:
    """Writes the examples, the indexes and the manifest under `scratch`. Returns their folder."""
    forms = {}
    for modality in preprocessor.modalities:
        if modality.stored_as != "array":
            forms[modality.name] = modality.stored_as
            if modality.placeholder_key:
                forms[modality.placeholder_key] = modality.stored_as
    examples = {split: tally.examples() for split, tally in tallies.items()}
    locations: dict[str, list[stored.RecordLocation]] = {}
    if preprocessor.has_only_tables:
        format_version = stored.TABLES_FORMAT_VERSION
        folder = scratch / "tables"
        folder.mkdir()
        for split, labelled in examples.items():
            arrays = (example.arrays for example in labelled)
            stored.save_tables(folder, split, plan.modalities, arrays)
    else:
        from data_pipelines.store import builder  # It imports TFDS.

        format_version = stored.FORMAT_VERSION
        folder, locations = builder.write(plan.task, forms, examples, scratch)
    keys = content_keys(tallies, plan.rules.version)
    for split, tally in tallies.items():
        stored.save_split(folder, split, tally.index(), locations.get(split, ()), keys[split])
    digests = [tally.digest() for tally in tallies.values()]
    if plan.rules.white_level != FULL_WHITE:
        digests.append(str(plan.rules.white_level))
    entries = {split: tally.entries for split, tally in tallies.items()}
    first_tally = next(iter(tallies.values()))  # That of training, or of the one split to score.
    stored.save_manifest(
        folder,
        format_version,
        forms=forms,
        task=plan.task,
        modalities=plan.modalities,
        fingerprint=cache.key_of(plan.task, *digests),
        sources={name: split.description for name, split in plan.splits.items()},
        cut_texts={split: tally.cut_texts for split, tally in tallies.items()},
        notes=plan.notes,
        drawn=[name for name, split in plan.splits.items() if split.drawn],
        overlaps=overview.find_overlaps(entries, keys),
        bad_rows=list(bad_rows.messages),
        features=first_tally.specs(),
    )
    return folder
