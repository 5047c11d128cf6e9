"""One run on a pump's readings, whose given splits flatter it in every way that is reported."""

import json

import numpy as np
import pandas as pd
import pytest

import mmprompt_jax
from mmprompt_jax.reporting.figures import Figure
from mmprompt_jax.tasks import scoring
from tests.data_pipelines.samples import write_csv

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def pumps(count, start):
    """A faulty pump reads twice as high. Each pump has four rows, and each row a day of its own."""
    rng = np.random.default_rng(start)
    numbers = start + np.arange(count)
    readings = rng.normal([0.12, 0.8, 0.33], 0.02, (count, 3)) * (1 + numbers[:, None] % 2)
    return pd.DataFrame(
        {
            "id": numbers,
            "sensor": [json.dumps(reading.tolist()) for reading in readings],
            "load": rng.random(count),
            "pump": numbers // 4,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(numbers, "D"),
            "label": np.where(numbers % 2, "faulty", "normal"),
        }
    )


def config(**changes):
    inputs = {"data.inputs": "sensor=features,facts=table:load", "train.epochs": 1}
    return mmprompt_jax.load_config("recipes/fast", inputs | changes)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    frames = {"train": pumps(48, 0), "val": pumps(8, 100), "test": pumps(12, 200)}
    train, _, test = frames.values()
    train.loc[46:, ["sensor", "label"]] = [["[5, 0, 0]", "dry"], ["[5, 0, 0.1]", "dry"]]
    test.loc[:2, "sensor"] = train.sensor[:3]
    test.loc[0, "load"] = train.load[0]
    test["pump"] = [0, 0, 1, 25, np.nan, *test.pump[5:]]  # Pump 25 is in val.
    test.loc[:5, "day"] = train.day[42:].to_list()
    folder = tmp_path_factory.mktemp("pumps")
    columns = {"data.columns.group": "pump", "data.columns.time": "day"}
    return folder, mmprompt_jax.train(config(**columns), folder, data=frames)


def test_features_keep_their_magnitude(run):
    assert run[1]["test"]["all"] == 1


def test_a_plain_head_learns_from_the_magnitude_too(tmp_path):
    changes = {"data.inputs": "sensor=features", "head.experts": False, "train.epochs": 10}
    assert mmprompt_jax.train(config(**changes), tmp_path, data=pumps(160, 0))["test"]["all"] == 1


def test_what_flatters_stands_beside_the_score(run, monkeypatch):
    folder, results = run
    assert results["seen_in_training"] == {"val": 0, "test": 3}
    assert results["seen_in_part"] == {"test": {"rows": 2, "inputs": {"sensor": 2}}}
    assert results["shared_groups"] == {"test": {"groups": 3, "rows": 4}}
    assert results["without_group"] == {"test": 1}
    assert results["before_training"] == {"test": 5}
    assert results["absent_classes"] == {"val": ["dry"], "test": ["dry"]}
    monkeypatch.setattr(Figure, "render", lambda figure: {"png": b""})
    for text in scoring.table(results, "test"), mmprompt_jax.report(folder).read_text():
        assert "Training saw 1 of these 12 test rows" in text
        assert "Training saw the sensor of 2 of these 12 test rows" in text
        assert "4 of these 12 test rows are in 3 groups that training also saw" in text
        assert "1 of these 12 test rows have no group" in text
        assert "5 of these 12 test rows are earlier than some training rows" in text
        assert "No test row has the class 'dry'" in text.replace("&#39;", "'")


def test_every_row_counts_in_the_experts_and_items_and_groups_are_left_out_whole(tmp_path):
    """The shops' features are far apart, so a shop says nothing about the others."""
    np.savez(tmp_path / "shop.npz", **{f"s{n}": np.eye(6)[n] for n in range(6)})
    for split, count in {"train": 48, "val": 6, "test": 6}.items():
        rows = [
            {"id": f"{split}{n}", "shop": f"s{n % 6}", "chain": n % 6 // 2, "load": n + 0.5}
            | {"label": "abc"[n % 6 // 2]}
            for n in range(count)
        ]
        write_csv(tmp_path / f"{split}.csv", rows)
    changes = {"data.path": str(tmp_path), "data.inputs": "shop=features,facts=table:load"}
    changes["head.kernel"] = True

    def vote_for_own_class(**more):
        memory = mmprompt_jax.Setup(config(**changes, **more)).frozen["kernel"]["memory"]
        assert len(memory["shop"]["anchors"]) == len(memory["facts"]["anchors"]) == 48
        return np.asarray(memory["shop"]["held_out"])[np.arange(48), np.arange(48) % 6 // 2, 1]

    # Of the 39 other shops' rows that vote, 7 or 8 have the class, whose prior is a third.
    np.testing.assert_allclose(np.exp(vote_for_own_class()) / 3, 7.5 / 39, atol=0.02)
    np.testing.assert_allclose(
        np.exp(vote_for_own_class(**{"data.columns.group": "chain"})), 1e-3, rtol=1e-3
    )
