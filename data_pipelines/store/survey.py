"""Makes a first pass over a source, to settle its task and its splits before anything is stored."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence

from data_pipelines.dataset import (
    FULL_WHITE,
    RULES_VERSION,
    DataRules,
    Task,
)
from data_pipelines.errors import UserError
from data_pipelines.modalities import images
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.settings import DataSettings
from data_pipelines.sources import label_types, labels
from data_pipelines.sources.rows import SPLITS, BadRows, OpenedSource
from data_pipelines.store import folds, row_weights, split_columns, splitting, version_1
from data_pipelines.store.entries import PlannedSplit
from data_pipelines.store.scanner import Scanner


@dataclasses.dataclass(frozen=True)
class Plan:
    """Holds what the first reading of a source decides: the task, the rules and the splits."""

    task: Task
    modalities: tuple[str, ...]
    splits: Mapping[str, PlannedSplit]
    notes: list[str]  # What was chosen for the user.
    scanner: Scanner
    rules: DataRules
    has_questions: bool

    def digest(self) -> str:
        """Returns a hash of the task and of every split's rows, which names the prepared folder."""
        content = hashlib.sha256(repr((self.task, self.modalities, self.notes)).encode())
        for name, split in self.splits.items():
            content.update(repr((name, split.description)).encode())
            for entry in split.entries:
                content.update(repr((entry.id, entry.labels, entry.content_hash)).encode())
                content.update("".join(entry.recordings).encode() + entry.split_columns)
        return content.hexdigest()


def survey(
    source: OpenedSource,
    settings: DataSettings,
    preprocessor: Preprocessor,
    bad_rows: BadRows,
    scored: tuple[str, Task] | None = None,
) -> Plan:
    """Reads every row once, infers the task, and draws the splits that the source lacks.

    Args:
        source: The rows.
        settings: The `data.*` settings.
        preprocessor: The inputs, and the rules of the run if it has already begun.
        bad_rows: Collects the rows that cannot be used.
        scored: If given, only this split is planned, with the labels of this task.
    """
    if settings.folds:
        source = folds.pooled(source)
    if scored:
        parts = {scored[0]: _part_to_score(source, scored[0], settings)}
    else:
        parts = {name: name for name in source.splits if name == "train" or source.has(name)}
    to_draw = [] if scored else [name for name in ("test", "val") if name not in parts]
    version = preprocessor.rules.version if preprocessor.rules else RULES_VERSION
    has_questions = "question" in settings.slots
    scanner = Scanner(source, preprocessor, bad_rows, settings.workers)
    splits = {}
    for name, part in parts.items():
        entries = scanner.scan(name, part, keyed=name == "train" and bool(to_draw) and version > 1)
        splits[name] = PlannedSplit(source.splits[part], part, entries)

    task = source.task or (scored and scored[1])
    if version >= 3:
        splits = _without_placeholder_labels(splits, task.classes if task else (), settings)
    task = task or _infer_task(splits["train"], settings, bad_rows, version)
    for name, split in splits.items():
        splits[name] = _with_usable_labels(name, split, task, settings, bad_rows, source.open_ended)
    splits = split_columns.with_times(splits, settings, bad_rows)
    if not scored:
        splits["train"] = row_weights.with_weights(splits["train"], settings, bad_rows)
    notes = [] if bad_rows.fatal else split_columns.check_groups(splits, settings)
    if source.open_ended and version == 1:
        notes += _drop_unknown_answers(splits, task)
    if not bad_rows.fatal:
        _check_unknown_tokens(settings, scanner.tokens, scanner.unknown_tokens)
    if to_draw and not bad_rows.fatal:
        # Without a list of answers, one that training lacks must be free to turn up in a test.
        # Folds are scored together, so they share one list.
        is_open = source.open_ended and not source.task and version > 1 and not settings.folds
        notes += splitting.draw(
            splits, to_draw, task, settings, preprocessor.names, version, keeps_classes=not is_open
        )
        if is_open:
            task = _infer_task(splits["train"], settings, bad_rows, version)
    if source.open_ended and version > 1:
        notes += _drop_unknown_answers(splits, task)
    if not (scored or bad_rows.fatal):
        notes += row_weights.settle(splits)
        if task.kind == "regression" and not source.task and version >= 3:
            # Its centre and spread must not depend on the labels that are now held out.
            as_regression = dataclasses.replace(settings, task="regression")
            task = _infer_task(splits["train"], as_regression, bad_rows, version)

    rules = preprocessor.rules or _fit_rules(preprocessor, scanner, splits.get("train"))
    if not preprocessor.rules and "train" in splits:
        training_rows = scanner.again(splits["train"].part, splits["train"].entries)
        rules = dataclasses.replace(rules, label_type=label_types.infer(task, training_rows))
    notes = [labels.describe(task), *notes, *_notes_on_rules(preprocessor, rules)]
    splits = {name: splits[name] for name in SPLITS if name in splits}
    return Plan(task, preprocessor.names, splits, notes, scanner, rules, has_questions)


def _part_to_score(source: OpenedSource, split: str, settings: DataSettings) -> str:
    """Returns the name under which the source has the rows to score as `split`.

    A table without splits has all its rows under "train", and is scored whole.
    """
    if source.has(split):
        return split
    if others := [name for name in SPLITS[1:] if source.has(name)]:
        raise UserError(f"{settings.path} has a {others[0]} split, but no {split} rows.")
    return "train"


def _fit_rules(
    preprocessor: Preprocessor, scanner: Scanner, train: PlannedSplit | None
) -> DataRules:
    """Returns a new run's data rules, fitted to the training rows.

    They have the value that counts as white in 16-bit images, and what each input's `fit` learns.
    """
    fitted = []
    for modality in preprocessor.modalities:
        # These are generators, so the rows are read again only for a modality that uses them.
        rows = scanner.again(train.part, train.entries) if train else ()
        values = ((row.where, value) for row in rows if (value := modality.value(row)) is not None)
        if learned := modality.fit(values):
            fitted.append((modality.name, learned))
    peak = max((entry.peak for entry in train.entries), default=0) if train else 0
    return DataRules(RULES_VERSION, images.white_level(peak), tuple(fitted))


def _notes_on_rules(preprocessor: Preprocessor, rules: DataRules) -> list[str]:
    """Returns sentences that tell the user what was fitted on the training rows."""
    fitted, notes = dict(rules.fitted), []
    for modality in preprocessor.modalities:
        if modality.name in fitted:
            notes += modality.notes(fitted[modality.name])
    if rules.white_level != FULL_WHITE:
        notes.append(f"White is {rules.white_level:,} in 16-bit images, as in the training images.")
    return notes


def _without_placeholder_labels(
    splits: Mapping[str, PlannedSplit], classes: Sequence[str], settings: DataSettings
) -> dict[str, PlannedSplit]:
    """Returns the splits with no label for the rows whose label is such as "?", and is no class."""
    entries = [entry for split in splits.values() for entry in split.entries]
    names = {name for entry in entries for name in entry.labels or ()}
    no_labels = {(name,) for name in labels.placeholders(names, settings).difference(classes)}
    cleared = {}
    for name, split in splits.items():
        entries = [
            dataclasses.replace(entry, labels=None) if entry.labels in no_labels else entry
            for entry in split.entries
        ]
        cleared[name] = dataclasses.replace(split, entries=entries)
    return cleared


def _infer_task(
    train: PlannedSplit, settings: DataSettings, bad_rows: BadRows, version: int
) -> Task:
    """Returns the task and classes that the training labels imply."""
    known = [entry.labels for entry in train.entries if entry.labels]
    if version == 1:
        settings = version_1.with_inferred_task(settings, known)
    try:
        return labels.infer_task(known, train.description, settings, version)
    except UserError:
        bad_rows.settle()  # Bad rows are the likelier cause, so they are reported first.
        raise


def _check_unknown_tokens(settings: DataSettings, tokens: int, unknown: int) -> None:
    """Raises a `UserError` if the tokenizer does not know too large a share of the tokens."""
    if unknown <= settings.max_unknown_share * tokens:
        return
    model = (
        "--config.backbone.name=FacebookAI/xlm-roberta-base"
        if settings.template
        else "--config=recipes/best "
        "--config.backbone.text=sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    )
    raise UserError(
        f"{unknown / tokens:.0%} of the tokens in {settings.path or settings.name} are unknown to "
        f"this model's tokenizer, so it cannot read the texts. Train a multilingual model, as with "
        f"{model}, or raise data.max_unknown_share from {settings.max_unknown_share:g}."
    )


def _with_usable_labels(
    name: str,
    split: PlannedSplit,
    task: Task,
    settings: DataSettings,
    bad_rows: BadRows,
    open_ended: bool,
) -> PlannedSplit:
    """Returns a split without the rows whose labels do not suit the task, and reports those."""
    if split.entries and all(entry.labels is None for entry in split.entries):
        if name == "test":
            return split  # It can still be predicted.
        raise UserError(f"{split.description} has no labels, which the {name} split needs.")
    classes = frozenset(task.classes)
    entries = []
    for entry in split.entries:
        if entry.labels is None and settings.task == task.kind == "multi_label":
            entry = dataclasses.replace(entry, labels=())
        allowed = (entry.labels or ()) if open_ended else classes
        if problem := labels.problem_with(entry.labels, task, allowed):
            bad_rows.add(entry.where, problem)
        else:
            entries.append(entry)
    return dataclasses.replace(split, entries=entries)


def _drop_unknown_answers(splits: dict[str, PlannedSplit], task: Task) -> list[str]:
    """Removes the training questions whose answer is no class. Returns notes on every split."""
    classes = frozenset(task.classes)
    notes = []
    for name, split in splits.items():
        known = [entry for entry in split.entries if classes.issuperset(entry.labels or ())]
        if unknown := len(split.entries) - len(known):
            fate = "are left out" if name == "train" else "count as wrong"
            notes.append(
                f"{unknown:,} {name} questions have an answer that is no class, and {fate}."
            )
        if name == "train":
            splits[name] = dataclasses.replace(split, entries=known)
    return notes
