"""An export's model card, its backbones' licences and the list of packages that it needs."""

import contextlib
import importlib.metadata
import importlib.resources
import os
import re
from collections.abc import Iterator

from data_pipelines.errors import UserError
from data_pipelines.inputs import TOWERS
from mmprompt_jax.config import sections
from mmprompt_jax.models.method import MEMORY
from mmprompt_jax.pretrained.source import Source
from mmprompt_jax.runs.folder import RESULTS
from mmprompt_jax.runs.trained import TrainedRun
from mmprompt_jax.tasks import scoring

_USE = """\
Install the listed packages, and then mmprompt-jax from its source or wheel without its own list,
which is for training. For an accelerator, add `jax[cuda13]` or `jax[tpu]`, and to read Parquet
tables, `pyarrow`.

    pip install -r requirements.txt
    pip install --no-deps PATH/TO/mmprompt-jax
    mmprompt serve --workdir=. --port=8000
    mmprompt predict --workdir=. --input=rows.csv --output=../predictions.csv

In Python, `mmprompt_jax.load(FOLDER)` opens it. It computes in float32 on a CPU, CUDA or a TPU."""


def files(run: TrainedRun) -> Iterator[tuple[str, bytes]]:
    settings, task = run.manifest.settings, run.manifest.task
    methods = sections.titles(settings) + ["full fine-tuning"] * settings.backbone.trainable
    facts = [
        f"Task: {task.kind.replace('_', ' ')}",
        f"Inputs: {', '.join(run.manifest.modalities)}; a row needs only one",
        f"Method: {', '.join(methods) or 'a head on the frozen backbone'}",
        *[f"Classes: {', '.join(task.classes)}"] * (task.kind != "regression"),
    ]
    backbones = []
    for number, name in enumerate(_pretrained(run), start=1):
        licence, text = _licence(name)
        if text:
            yield f"LICENSE-{number}.txt", text
            licence += f"; see LICENSE-{number}.txt"
        is_path = os.path.isabs(name) or os.path.exists(name) or "://" in name
        backbones.append(f"{os.path.basename(name.rstrip('/')) if is_path else name}: {licence}")
    parts = {
        "# Model card": _literal("\n".join(facts)),
        "## Use": _USE,
        "## Scores": _scores(run),
        "## Backbones and licences": "The weights include theirs, so their terms apply.\n\n"
        + _literal("\n".join(backbones)),
        "## Training data": _training_data(run),
    }
    yield "README.md", "\n".join(f"{title}\n\n{text}\n" for title, text in parts.items()).encode()
    names = (importlib.resources.files(__package__) / "packages.txt").read_text().split()
    if not {x.kind for x in settings.data.modalities} & {"audio", "video"}:
        names.remove("av")
    yield "requirements.txt", "".join(f"{x}{_version(x)}\n" for x in names).encode()


def _literal(text: str) -> str:
    """As a block of code, so that no user's name is read as Markdown or HTML."""
    return "\n".join(f"    {line}".rstrip() for line in text.splitlines())


def _scores(run: TrainedRun) -> str:
    results = run.folder.read_current(RESULTS) or {}
    tables = [scoring.table(results, split) for split in ("val", "test") if split in results]
    return _literal("\n\n".join(tables)) or "The run had not been scored when it was exported."


def _pretrained(run: TrainedRun) -> list[str]:
    settings = run.manifest.settings
    names = settings.backbone
    kinds = {TOWERS.get(x.kind) for x in settings.data.modalities}
    used = [
        names.name,
        *(getattr(names, key) for key in ("text", "image", "audio") if key in kinds),
    ]
    consulted = [method.consults for method in run.engine.model.methods.values()]
    own = {x.use for x in sections.of_user(settings)}
    return [x for x in dict.fromkeys([*used, names.tokenizer, *consulted]) if x and x not in own]


def _licence(name: str) -> tuple[str, bytes]:
    """Returns what the head of the model's own card says, and the text that comes with it."""
    stated, text = None, b""
    with contextlib.suppress(UserError):  # Neither a folder nor on the hub.
        if readme := Source(name).file("README.md"):
            head = readme.read_bytes().decode(errors="replace").partition("\n---")[0]
            stated = re.findall(r"(?m)^license(?:_name)?:[\s'\"-]*([^'\"\r\n]+)", head)
        paths = map(Source(name).file, ("LICENSE", "LICENSE.txt", "LICENSE.md"))
        text = next((path.read_bytes() for path in paths if path), b"")
    return ", ".join(stated or ["its licence could not be found; look it up before sharing"]), text


def _training_data(run: TrainedRun) -> str:
    keepers = [
        x.title
        for name, x in run.engine.model.methods.items()
        if MEMORY in run.params.get(name, ())
    ]
    if keepers:
        return (
            f"**This export holds training data.** The memory of {' and '.join(keepers)} in "
            "model.safetensors is made from the training rows, whose texts, pictures and labels "
            "may be recovered from it. Share it only as you would share them."
        )
    if any(x.kind == "table" for x in run.manifest.settings.data.modalities):
        return (
            "It holds no training text, picture or sound. Of each of a table's columns it holds "
            "the categories that occur twice or more, and the quantiles of the numbers."
        )
    return "It holds no training text, picture or sound."


def _version(requirement: str) -> str:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # The `serve` extra.
        return f"=={importlib.metadata.version(requirement.partition('[')[0])}"
    return ""
