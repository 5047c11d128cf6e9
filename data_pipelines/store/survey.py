"""A first pass over a source: the task, the splits and a hash of it all."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from data_pipelines.dataset import FULL_WHITE, DataRules, Task, stack_keys
from data_pipelines.errors import UserError
from data_pipelines.modalities import images
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.settings import DataSettings
from data_pipelines.sources import labels
from data_pipelines.sources.rows import SPLITS, BadRows, Opened
from data_pipelines.store import duplicates, holdout, version_1
from data_pipelines.store.scanning import Entry, Scanner

# Raise it when the same files give other rows or splits. Stored runs keep the version they had.
RULES_VERSION = 2


@dataclasses.dataclass(frozen=True)
class PlannedSplit:
    description: str
    part: str  # The source's split that its rows are in.
    entries: list[Entry]
    drawn: bool = False  # A share of the training rows, which an edit of them would redraw.


@dataclasses.dataclass(frozen=True)
class Plan:
    task: Task
    modalities: tuple[str, ...]
    splits: Mapping[str, PlannedSplit]
    notes: list[str]  # What was chosen for the user.
    scanner: Scanner
    rules: DataRules
    has_questions: bool

    def digest(self) -> str:
        content = hashlib.sha256(repr((self.task, self.modalities, self.notes)).encode())
        for name, split in self.splits.items():
            content.update(repr((name, split.description)).encode())
            for entry in split.entries:
                content.update(repr((entry.id, entry.labels, entry.content_hash)).encode())
                content.update("".join(entry.recordings).encode())
        return content.hexdigest()


def survey(
    source: Opened,
    settings: DataSettings,
    preprocessor: Preprocessor,
    bad_rows: BadRows,
    scored: tuple[str, Task] | None = None,
) -> Plan:
    if scored:
        parts = {scored[0]: _part_to_score(source, scored[0], settings)}
    else:
        parts = {name: name for name in source.splits if name == "train" or source.has(name)}
    absent = [] if scored else [name for name in ("test", "val") if name not in parts]
    version = preprocessor.rules.version if preprocessor.rules else RULES_VERSION
    scanner = Scanner(source, preprocessor, bad_rows, settings.workers)
    splits = {}
    for name, part in parts.items():
        entries = scanner.scan(name, part, keyed=name == "train" and bool(absent) and version > 1)
        splits[name] = PlannedSplit(source.splits[part], part, entries)

    task = source.task or (scored and scored[1])
    task = task or _task(splits["train"], settings, bad_rows, version)
    splits = {
        name: _with_usable_labels(name, split, task, settings, bad_rows, source.open_ended)
        for name, split in splits.items()
    }
    notes = [labels.describe(task)]
    if source.open_ended and version == 1:
        notes += _drop_unknown_answers(splits, task)
    has_questions = "question" in settings.slots
    if not bad_rows.fatal:
        _check_unknown_tokens(settings, *scanner.tokens)
    if absent and not bad_rows.fatal:
        rows = splits["train"].entries
        keys = stack_keys([entry.keys for entry in rows], preprocessor.names, has_questions)
        ties = [(*entry.recordings, *filter(None, [entry.item])) for entry in rows]
        together = duplicates.groups(keys, ties) if version > 1 else None
        # Without a list of answers, one that training lacks must be free to turn up in a test.
        is_open = source.open_ended and not source.task and version > 1
        notes += _draw_splits(splits, absent, together, task, settings, keeps_classes=not is_open)
        if is_open:
            task = _task(splits["train"], settings, bad_rows, version)
            notes[0] = labels.describe(task)
    if source.open_ended and version > 1:
        notes += _drop_unknown_answers(splits, task)

    peaks = [entry.peak for entry in splits["train"].entries] if "train" in splits else []
    rules = preprocessor.rules or DataRules(
        version,
        images.white_level(max(peaks, default=0)),
        tuple(_fit(preprocessor, scanner, splits.get("train"))),
    )
    for x in preprocessor.modalities:
        notes += [
            note for name, fitted in rules.fitted if name == x.name for note in x.notes(fitted)
        ]
    if rules.white_level != FULL_WHITE:
        notes.append(f"White is {rules.white_level:,} in 16-bit images, as in the training images.")
    splits = {name: splits[name] for name in SPLITS if name in splits}
    return Plan(task, preprocessor.names, splits, notes, scanner, rules, has_questions)


def _part_to_score(source: Opened, split: str, settings: DataSettings) -> str:
    """A table that says nothing of splits is scored whole."""
    if source.has(split):
        return split
    if others := [name for name in SPLITS[1:] if source.has(name)]:
        raise UserError(f"{settings.path} has a {others[0]} split, but no {split} rows.")
    return "train"


def _fit(
    preprocessor: Preprocessor, scanner: Scanner, train: PlannedSplit | None
) -> Iterator[tuple[str, str]]:
    """The rows are read again only for a modality that asks for them."""
    for x in preprocessor.modalities:
        rows = scanner.again(train.part, train.entries) if train else ()
        values = ((row.where, value) for row in rows if (value := x.value(row)) is not None)
        if fitted := x.fit(values):
            yield x.name, fitted


def _task(train: PlannedSplit, settings: DataSettings, bad_rows: BadRows, version: int) -> Task:
    known = [entry.labels for entry in train.entries if entry.labels]
    if version == 1:
        settings = version_1.of_labels(settings, known)
    try:
        return labels.infer_task(known, train.description, settings)
    except UserError:
        bad_rows.settle()  # They are the likelier cause.
        raise


def _check_unknown_tokens(settings: DataSettings, tokens: int, unknown: int) -> None:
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
    if split.entries and all(entry.labels is None for entry in split.entries):
        if name == "test":
            return split  # It can still be predicted.
        raise UserError(f"{split.description} has no labels, which the {name} split needs.")
    classes = frozenset(task.classes)
    entries = []
    for entry in split.entries:
        if entry.labels is None and settings.task == task.kind == "multi_label":
            entry = dataclasses.replace(entry, labels=())
        known = (entry.labels or ()) if open_ended else classes
        if problem := labels.problem_with(entry.labels, task, known):
            bad_rows.add(entry.where, problem)
        else:
            entries.append(entry)
    return dataclasses.replace(split, entries=entries)


def _drop_unknown_answers(splits: dict[str, PlannedSplit], task: Task) -> list[str]:
    notes, classes = [], frozenset(task.classes)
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


def _draw_splits(
    splits: dict[str, PlannedSplit],
    names: list[str],
    together: duplicates.Groups | None,  # None under the first rules.
    task: Task,
    settings: DataSettings,
    keeps_classes: bool,
) -> list[str]:
    notes, classes = [], frozenset(() if task.kind == "regression" else task.classes)
    total = len(splits["train"].entries)
    origin = splits["train"].description
    for name in names:
        train, share = splits["train"], getattr(settings, f"{name}_share")
        of_rest = share * total / max(len(train.entries), 1)
        held_out = holdout.choose(
            [entry.id for entry in train.entries],
            # Answers that are no class form one stratum, of which training need keep nothing.
            [tuple(filter(classes.__contains__, entry.labels or ())) for entry in train.entries],
            version_1.groups(train.entries, of_rest) if together is None else together,
            share=of_rest,
            seed=settings.split_seed,
            split=name,
            keeps_classes=keeps_classes,
        )
        if held_out.all() or not held_out.any():
            few = "separate recordings" if any(x.recordings for x in train.entries) else "rows"
            raise UserError(
                f"There is no {name} split, and {origin} has too few {few} to spare any: training "
                "keeps every class, and rows that share a text or an image stay together. "
                "Add rows, or give the splits yourself."
            )
        together = None if together is None else together[~held_out]
        description = f"{100 * share:g}% of {origin}, stratified, with seed {settings.split_seed}"
        taken = list(itertools.compress(train.entries, held_out))
        rest = list(itertools.compress(train.entries, np.logical_not(held_out)))
        splits[name] = PlannedSplit(description, train.part, taken, drawn=True)
        splits["train"] = PlannedSplit(f"the rest of {origin}", train.part, rest)
        notes.append(f"There is no {name} split, so it is {description} (data.{name}_share).")
    return notes
