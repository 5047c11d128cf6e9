"""The programs in examples/, and classes of the user's own, used as a user would."""

import json
import runpy
import shutil

import jax
import numpy as np
import pytest

import mmprompt_jax
from mmprompt_jax import UserError
from mmprompt_jax.cli import main
from mmprompt_jax.config import files, sections, to_settings
from tests import tiny

pytestmark = pytest.mark.long

EXAMPLES = tiny.ROOT / "examples"
TOWER = """
import jax.numpy as jnp
import optax
from flax import linen as nn
from mmprompt_jax import Method, Tokens, Tower
from mmprompt_jax.config.settings import GroupSettings
from helper import SCALE

class Colours(Tower):
    channels: int = 8
    title = "Mean colour"
    width = property(lambda self: self.channels)

    @nn.compact
    def __call__(self, modality, context):
        pixels = context.batch[modality]["patches"]
        colour = pixels.reshape(len(pixels), 1, -1, 3).mean(2) / SCALE
        return Tokens.of(nn.Dense(self.channels)(colour - 0.5))

class Counter(Method):
    rate: float = 0.0

    def groups(self):
        return {"own": GroupSettings(self.rate, 0.0)}

    def group(self, path):
        return "fixed" if path == ("rows",) else "own"

    def prepare(self, params, setup):
        rows = sum(int((batch["weight"] > 0).sum()) for batch in setup.batches())
        return params | {"rows": jnp.float32(rows)}

    @nn.compact
    def fuse(self, tokens, context):
        rows, pull = (self.param(name, nn.initializers.zeros, ()) for name in ("rows", "pull"))
        context.add_loss(1e-3 * rows - pull)
        return tokens
"""


def small(table, **changes):
    return tiny.overrides(table, data__name="table", train__epochs=1, **changes)


@pytest.fixture(scope="module")
def swept(table, tmp_path_factory):
    """A copy of the new method, and its sweep."""
    folder = shutil.copytree(EXAMPLES / "new_method", tmp_path_factory.mktemp("own") / "code")
    flags = [f"--config.{key}={value}" for key, value in small(table).items()]
    command = ["sweep", f"--config={folder}/config.py", f"--workdir={folder.parent}/sweep", *flags]
    assert main.run([*command, "--sweep.input_prompt.length=0,2"]) == 0
    return folder, folder.parent / "sweep"


def test_a_new_method_is_swept_and_reported_under_its_title(swept):
    _, workdir = swept
    results = json.loads((workdir / "input_prompt.length=2,seed=0/results.json").read_text())
    assert results["parameters"]["input_prompt"] == (24 + 2 + 1) * 32 + (32 + 1) * 2 * 24
    page = mmprompt_jax.report(workdir).read_text()
    assert "Input-dependent prompt" in page and "Against the baseline" in page
    assert len((EXAMPLES / "new_method/method.py").read_text().splitlines()) <= 60


def test_its_code_is_imported_only_on_trust_and_only_unchanged(swept, tmp_path, capsys):
    folder, workdir = swept
    run, original = workdir / "input_prompt.length=2,seed=0", (folder / "method.py").read_text()
    predict = ["predict", f"--workdir={run}", "--text=rain"]
    assert main.run(predict) == 1
    assert "--trust-code" in capsys.readouterr().err
    assert main.run([*predict, "--trust-code"]) == 0
    answer = capsys.readouterr().out

    shutil.copytree(folder, tmp_path / "moved")
    (folder / "method.py").write_text(original.replace("nn.gelu", "nn.relu"))
    try:
        assert main.run([*predict, "--trust-code"]) == 1
        assert "method.py" in capsys.readouterr().err
        baseline = workdir / "seed=0"  # It does not use the code.
        assert main.run(["predict", f"--workdir={baseline}", "--text=rain"]) == 0
        capsys.readouterr()
        moved = f"--config.input_prompt.folder={tmp_path}/moved"
        assert main.run([*predict, "--trust-code", moved]) == 0
        assert capsys.readouterr().out == answer
    finally:
        (folder / "method.py").write_text(original)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("length", 65, "must be from 0 to 64"), ("lenght", 1, "Did you mean 'input_prompt.length'")],
)
def test_its_settings_are_checked_like_ours(key, value, message):
    with pytest.raises(UserError, match=message):
        mmprompt_jax.load_config(EXAMPLES / "new_method/config.py", {f"input_prompt.{key}": value})


def test_an_own_tower_learns_and_a_method_prepares_and_has_its_own_groups(table, tmp_path):
    (tmp_path / "parts.py").write_text(TOWER)
    (tmp_path / "helper.py").write_text("SCALE = 255")
    (tmp_path / "base.py").write_text("NAME = 'table'")
    (tmp_path / "mine.py").write_text(
        "import base\nfrom mmprompt_jax import load_config, use\n"
        "def get_config():\n"
        "    config = load_config(base.NAME)\n"
        "    config.backbone.image = use(config, 'colours', 'parts:Colours')\n"
        "    use(config, 'counter', 'parts:Counter')\n"
        "    return config\n"
    )
    assert set(files.local_files(tmp_path / "mine.py")) == {"base.py", "helper.py", "parts.py"}
    overrides = tiny.overrides(table, prompt__kind="none", train__test=False, counter__rate=0.1)
    overrides |= {"backbone.name": "", "backbone.text": tiny.ROOT / "tests/reference/towers/bert"}
    overrides |= {"data.max_unknown_share": 1.0, "optimizer.head.learning_rate": 0.03}
    overrides |= {"missing.val.type": "text", "missing.val.rate": 1.0, "optimizer.warmup": 0.0}
    config = mmprompt_jax.load_config(tmp_path / "mine.py", overrides)
    assert sections.titles(to_settings(config)) == ["Counter"]
    assert mmprompt_jax.train(config, tmp_path / "run")["val"]["all"] == 1.0

    run = mmprompt_jax.load(tmp_path / "run", trust_code=True).run
    # Under a constant gradient, each of Adam's steps is as long as its falling learning rate.
    pull = sum(0.1 * (1 - step / 12) for step in range(run.step))
    assert jax.device_get(run.params["counter"]) == pytest.approx({"rows": 44, "pull": pull}, 1e-4)


def test_the_own_loop_learns(table):
    train = runpy.run_path(str(EXAMPLES / "own_loop.py"))["train"]
    config = tiny.config(table, train__epochs=60, train__batch_size=44, missing__resample=False)
    config.missing.val.rate = 0.0
    assert train(config)["all"] == 1.0


def test_the_first_batch_has_the_loss_that_train_reports_to_its_callback(table, tmp_path):
    logged = []
    config = tiny.config(table)
    results = mmprompt_jax.train(config, tmp_path, on_metrics=lambda *x: logged.append(x))
    losses = [(step, x["train/loss"]) for x, step in logged if "train/loss" in x]
    assert losses == list(
        enumerate(json.loads((tmp_path / "history.json").read_text())["losses"], 1)
    )
    assert logged[-1][0]["test/accuracy/all"] == results["test"]["all"]

    setup = mmprompt_jax.Setup(config)
    loss = jax.jit(setup.loss)(setup.trainable, setup.frozen, next(setup.batches()))
    np.testing.assert_allclose(loss, losses[0][1], rtol=1e-5)


def test_two_runs_are_compared_by_case(swept):
    _, workdir = swept
    runs = {"without": workdir / "seed=0", "with": workdir / "input_prompt.length=2,seed=0"}
    table = runpy.run_path(EXAMPLES / "compare_runs.py")["comparison"](runs)
    heading, *rows = (line.split() for line in table.splitlines())
    assert heading == ["test", "accuracy", "without", "with"] and rows[0][0] == "all"
    for column, run in enumerate(runs.values(), 1):
        stored = json.loads((run / "results.json").read_text())["test"]
        shown = {row[0]: float(row[column]) for row in rows}
        assert shown == pytest.approx({k: v for k, v in stored.items() if v is not None}, abs=5e-5)
