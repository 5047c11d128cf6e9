"""train.init_from."""

import json
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
from flax import traverse_util
from scipy import stats

import mmprompt_jax
from data_pipelines.dataset import DataRules
from data_pipelines.modalities.table import TableModality
from data_pipelines.settings import DataSettings
from mmprompt_jax import Setup, Stopped, UserError
from mmprompt_jax.runs.checkpoints import Checkpoints
from mmprompt_jax.runs.folder import RunFolder
from mmprompt_jax.training.warm_start import WarmStart
from tests import tiny


def flat(params):
    return traverse_util.flatten_dict(jax.device_get(params), sep="/")


def test_classes_are_matched_by_name(table, finished_run, tmp_path):
    frame = pd.read_csv(table / "train.csv")
    frame["image"] = [table / x for x in frame.image]
    frame["label"] = [["rain", "sun", "ash", "dawn"][n % 4] for n in range(len(frame))]
    frame.to_csv(tmp_path / "train.csv", index=False)
    setup = Setup(tiny.config(table, data__path=str(tmp_path), train__init_from=str(finished_run)))
    assert setup.dataset.task.classes == ("ash", "dawn", "rain", "sun")
    found, fresh = flat(setup.trainable), flat(setup.unprepared)
    old = flat(mmprompt_jax.load(finished_run).run.params)  # Of dawn, farm and rain.
    assert {"prompts", "head"} == {path.split("/")[0] for path in found}
    for path, values in found.items():
        expected = old[path]
        if path.startswith("head/output"):
            columns = fresh[path][..., 0], old[path][..., 0], old[path][..., 2], fresh[path][..., 3]
            expected = np.stack(columns, -1)
        np.testing.assert_array_equal(values, expected, path)


def test_a_regression_and_a_tables_categories_carry_over(tmp_path):
    def config(name, brands, scale, **changes):
        rows = [(brands[n % 3], scale * (n + 0.5)) for n in range(30)]
        pd.DataFrame(rows, columns=["brand", "label"]).to_csv(tmp_path / f"{name}.csv", index=False)
        own = {"data.path": str(tmp_path / f"{name}.csv"), "data.inputs": "facts=table:brand"}
        own |= {"backbone.name": "", "prompt.kind": "none", "train.epochs": 1, "train.test": False}
        return mmprompt_jax.load_config("table", own | changes)

    mmprompt_jax.train(config("old", ["kim", "lee", "roy"], 1), tmp_path / "first")
    # The values stay as they start, and so must the predictions, whatever the labels' scale.
    still = {f"optimizer.{x}.learning_rate": 0.0 for x in ("head", "adapters", "backbone")}
    still["train.init_from"] = str(tmp_path / "first")
    mmprompt_jax.train(config("new", ["abe", "roy", "kim"], 7, **still), tmp_path / "second")
    frame = pd.DataFrame({"brand": ["kim", "roy"]})
    old, new = (mmprompt_jax.load(tmp_path / x).predict(frame).labels for x in ("first", "second"))
    assert abs(old[0] - old[1]) > 0.01
    np.testing.assert_allclose(new, old, atol=1e-4)


def test_earlier_rows_count_as_seen_and_resuming_needs_no_earlier_run(
    table, finished_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished_run, "first")
    train, val, test = (pd.read_csv(table / f"{x}.csv") for x in ("train", "val", "test"))
    data = {"train": train[:32], "val": val, "test": pd.concat([train[32:], test[:5]])}
    for frame in data.values():
        frame["text"] = frame.text + " " + frame.id  # Only the pictures repeat.
    config, save = tiny.config(table, train__init_from="first"), Checkpoints.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise Stopped

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Checkpoints, "save", save_and_stop)
        mmprompt_jax.train(config, "second", data=data)
    shutil.rmtree("first")
    results = mmprompt_jax.train(config, "second", data=data)
    assert results["resumed_from_step"] == 4
    assert results["seen_in_training"] == {"val": 0, "test": 12}
    old, new = (RunFolder(x).read_json("history.json")["losses"] for x in (finished_run, "second"))
    assert new[0] < old[0]
    with pytest.raises(UserError, match=r"train\.init_from: .* there, '' here"):
        mmprompt_jax.train(tiny.config(table), "second", data=data)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompt.kind": "attention"}, "prompt.kind: input there, attention here"),
        ({"prompt.length": 3}, "prompt.length: 2 there, 3 here"),
        ({"lora.rank": 2}, "lora.rank: 0 there, 2 here"),
        ({"backbone.trainable": True}, "backbone.trainable: False there, True here"),
        ({"train.init_from": "absent"}, r"train.init_from: \S+absent is not a run"),
    ],
)
def test_another_model_is_refused(table, finished_run, tmp_path, changes, message):
    config = tiny.config(table, **{"train.init_from": str(finished_run), **changes})
    with pytest.raises(UserError, match=message):
        mmprompt_jax.train(config, tmp_path)
    assert not (tmp_path / "config.json").exists()


def test_another_backbone_is_refused(table, finished_run, tmp_path):
    other = str(tiny.write_backbone(tmp_path / "other", num_hidden_layers=3))
    config = tiny.config(table, backbone__name=other, train__init_from=str(finished_run))
    with pytest.raises(UserError, match=f"another backbone: backbone.name={table}/backbone"):
        mmprompt_jax.train(config, tmp_path / "run")


def test_the_earlier_runs_code_is_never_imported(table, finished_run, tmp_path):
    first = shutil.copytree(finished_run, tmp_path / "first")
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    content = json.loads((first / "config.json").read_text())
    section = {"use": "theirs:Own", "folder": str(tmp_path), "sha256": "", "title": "Own"}
    content["config"]["own"] = section
    (first / "config.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=r"own\.use: theirs:Own there, unused here"):
        mmprompt_jax.train(tiny.config(table, train__init_from=str(first)), tmp_path / "run")
    assert not (tmp_path / "ran").exists()


def test_remembered_flags_of_an_older_run_become_what_the_new_run_makes_of_them():
    words = {
        "version": 1,
        "columns": [{"name": "member", "categories": ["true", "false"]}],
        "notes": [],
    }
    table = TableModality("facts", ("member",))
    fitted = table.fit(("", [cell]) for cell in [True, False] * 5)
    warm_start = object.__new__(WarmStart)
    warm_start.manifest = SimpleNamespace(
        features=(), data_rules=DataRules(2, fitted=(("facts", json.dumps(words)),))
    )
    new_run = SimpleNamespace(
        features=(),
        data_rules=DataRules(3, fitted=(("facts", fitted),)),
        settings=SimpleNamespace(data=DataSettings(inputs="facts=table:member")),
    )
    vectors = warm_start.vectors_for(new_run, "facts", np.array([[0, 1, 0], [0, 0, 1.0]]))
    quartile = stats.norm.ppf(0.75)
    np.testing.assert_allclose(vectors, [[quartile, 0, 1], [-quartile, 1, 0]])
