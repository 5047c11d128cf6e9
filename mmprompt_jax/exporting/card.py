"""An export's model card, its backbones' licences and the list of packages that it needs."""

import importlib.metadata
import importlib.resources
import logging
import os
import re
from collections.abc import Iterator

from data_pipelines.dataset import MIN_ROWS
from data_pipelines.errors import UserError
from mmprompt_jax.config import Settings, sections
from mmprompt_jax.engine import portable
from mmprompt_jax.exporting.int8_score import Int8Score
from mmprompt_jax.models.method import Method
from mmprompt_jax.prediction import export_format
from mmprompt_jax.pretrained.parts import Backbone
from mmprompt_jax.pretrained.source import ModelFiles
from mmprompt_jax.runs.folder import RESULTS
from mmprompt_jax.runs.trained import TrainedRun
from mmprompt_jax.tasks import scoring

logger = logging.getLogger(__name__)

_USE = """\
Install the listed packages, and then mmprompt-jax from its source or wheel without its own list,
which is for training. To read Parquet tables, add `pyarrow`.

    pip install -r requirements.txt
    pip install --no-deps PATH/TO/mmprompt-jax
    mmprompt serve --workdir=. --port=8000
    mmprompt predict --workdir=. --input=rows.csv --output=../predictions.csv
    mmprompt explain --workdir=. --input=rows.csv --output=../explanations.csv

In Python, `mmprompt_jax.load(FOLDER)` opens it."""
# By the export's format.
_RUNTIME = {
    "jax": "It computes in float32 on a CPU, or with `jax[cuda13]` or `jax[tpu]` on those.",
    "onnx": f"It runs {export_format.GRAPH} in ONNX Runtime, on a CPU.",
}
_PACKAGE_LIST = {"jax": "packages.txt", "onnx": "onnx_packages.txt"}

# The value of a line "license:" or "license_name:" in the front matter of a model card.
_STATED_LICENCE = re.compile(r"(?m)^license(?:_name)?:[\s'\"-]*([^'\"\r\n]+)")
_LICENCE_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md")


def files(
    run: TrainedRun, backbone: Backbone, format: str, int8_score: Int8Score | None
) -> Iterator[tuple[str, bytes]]:
    """Yields the name and content of each licence, of the model card and of the requirements."""
    backbone_lines = []
    for number, source in enumerate(_pretrained_models(run, backbone), start=1):
        licence, licence_text = _licence(source)
        if licence_text:
            yield f"LICENSE-{number}.txt", licence_text
            licence += f"; see LICENSE-{number}.txt"
        commit = backbone.revisions.commits.get(source.name)
        name = _without_folders(source.name)
        if commit:
            name = f"{name.partition('@')[0]}@{commit}"
        backbone_lines.append(f"{name}: {licence}")
    backbones = _code_block("\n".join(backbone_lines))
    licences = f"The weights include theirs, so their terms apply.\n\n{backbones}"
    scores = _scores(run)
    if int8_score:
        scores += f"\n\nThe run computes in floating point, and this export in int8. {int8_score}"
    card = {
        "# Model card": _code_block("\n".join(_summary(run))),
        "## Use": f"{_USE} {_RUNTIME[format]}",
        "## Scores": scores,
        "## Backbones and licences": licences if backbones else "It has no pretrained weights.",
        "## Training data": _training_data(run),
    }
    markdown = "\n".join(f"{title}\n\n{text}\n" for title, text in card.items())
    yield export_format.CARD, markdown.encode()
    yield export_format.REQUIREMENTS, _requirements(run, format).encode()


def _summary(run: TrainedRun) -> list[str]:
    """Returns the card's first lines: the task, the inputs, the method and the classes."""
    settings = run.manifest.settings
    task = run.manifest.task
    methods = list(sections.titles(settings))
    if settings.backbone.trainable:
        methods.append("full fine-tuning")
    lines = [
        f"Task: {task.kind.replace('_', ' ')}",
        f"Inputs: {', '.join(run.manifest.modalities)}; a row needs only one",
        f"Method: {', '.join(methods) or 'a head on the frozen backbone'}",
    ]
    if task.kind != "regression":
        lines.append(f"Classes: {', '.join(task.classes)}")
    return lines


def _code_block(text: str) -> str:
    """Returns text as a Markdown code block, so that no user's name is read as markup."""
    return "\n".join(f"    {line}".rstrip() for line in text.splitlines())


def _scores(run: TrainedRun) -> str:
    """Returns the tables of the run's validation and test scores, or says that it has none."""
    results = run.folder.read_current(RESULTS) or {}
    tables = [scoring.table(results, split) for split in ("val", "test") if split in results]
    return _code_block("\n\n".join(tables)) or "The run had not been scored when it was exported."


def _pretrained_models(run: TrainedRun, backbone: Backbone) -> list[ModelFiles]:
    """Returns the pretrained models and the named tokenizer that the run uses, each once."""
    sources = list(backbone.sources)
    if run.manifest.settings.backbone.tokenizer and backbone.tokenizer_files:
        sources.append(backbone.tokenizer_files)
    if encoder := portable.auxiliary_encoder(run.engine.model):
        sources.append(encoder.source)
    return list({source.name: source for source in sources}.values())


def _without_folders(name: str) -> str:
    """Returns a model's name on the hub as it is, and of a path only the last part."""
    is_path = os.path.isabs(name) or os.path.exists(name) or "://" in name
    return os.path.basename(name.rstrip("/")) if is_path else name


def _licence(source: ModelFiles) -> tuple[str, bytes]:
    """Returns the licence that a pretrained model's card states, and its licence file's content."""
    stated = []
    licence_text = b""
    try:
        if readme := source.file("README.md"):
            front_matter = readme.read_bytes().decode(errors="replace").partition("\n---")[0]
            stated = _STATED_LICENCE.findall(front_matter)
        for file_name in _LICENCE_FILES:
            if path := source.file(file_name):
                licence_text = path.read_bytes()
                break
    except UserError:  # The hub does not answer, or the model is a lone checkpoint file.
        logger.warning("The licence of %s could not be read, so look it up.", source.name)
        stated.append("its licence could not be read in full; look it up before sharing")
    licence = ", ".join(stated) or "its licence could not be found; look it up before sharing"
    return licence, licence_text


def methods_with_rows(settings: Settings) -> list[Method]:
    """Returns a run's methods that store single training rows, which an export would reveal."""
    return [method for _, method in sections.methods(settings) if method.held_rows]


def _training_data(run: TrainedRun) -> str:
    """Returns the card's paragraph on what the export reveals of the training data."""
    if methods := methods_with_rows(run.manifest.settings):
        titles = " and ".join(method.title for method in methods)
        return (
            f"**This export holds training data.** The memory of {titles} among its "
            "weights is made from the training rows, whose texts, pictures and labels "
            "may be recovered from it. Share it only as you would share them."
        )
    paragraph = (
        "It holds no training text, picture or sound. statistics.json has the mean of the training "
        "labels, and quantiles and means of the errors on held-out rows."
    )
    if not any(entry.kind == "table" for entry in run.manifest.settings.data.modalities):
        return paragraph
    if run.manifest.data_rules.version < 3:
        return (
            f"{paragraph} **It holds cells of the training table**, since an earlier release began "
            "its run: the categories that occur twice or more, and exact numbers as quantiles."
        )
    return (
        f"{paragraph} Of each of a table's columns it holds the categories and numbers that at "
        f"least {MIN_ROWS} rows share, and rounded quantiles."
    )


def _requirements(run: TrainedRun, format: str) -> str:
    """Returns the content of `requirements.txt`: the packages needed to predict and to serve.

    In the lists, a comment after a package names the kinds of input that alone need it.
    """
    listed = (importlib.resources.files(__package__) / _PACKAGE_LIST[format]).read_text()
    kinds = {entry.kind for entry in run.manifest.settings.data.all_inputs(run.manifest.modalities)}
    lines = []
    for line in listed.splitlines():
        package, _, needing_kinds = line.partition("#")
        if not needing_kinds or kinds.intersection(needing_kinds.split()):
            lines.append(f"{_pinned(package.strip())}\n")
    return "".join(lines)


def _pinned(requirement: str) -> str:
    """Returns a requirement pinned to the installed version, or as it is if none is installed."""
    package = requirement.partition("[")[0]
    try:
        return f"{requirement}=={importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:  # The extra `serve` is optional.
        return requirement
