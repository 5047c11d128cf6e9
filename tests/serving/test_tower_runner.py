"""A run and its export encode each input separately, and agree with the whole model."""
# ruff: noqa: F811

import copy
import dataclasses
import functools
import shutil

import numpy as np
import pytest

import mmprompt_jax
from mmprompt_jax import UserError
from mmprompt_jax.exporting import check
from mmprompt_jax.prediction import description, predictor
from tests.serving import using
from tests.serving.test_routes import FACTS, FULL_ROW, model, models, trained  # noqa: F401
from tests.serving.test_shapley import by_every_order


def test_explaining_runs_the_text_tower_once_and_equals_the_sum_over_orders(model, monkeypatch):
    columns = {"words": ["note"], "facts": FACTS, "wave": ["wave"]}
    rows = [FULL_ROW, FULL_ROW | {"note": "a farm, rain", "wave": None}]
    collate, texts_read = description.ModelDescription.collate, []

    def counting(self, shape, split, positions):
        batch = collate(self, shape, split, positions)
        texts_read.append(len(positions) if "words" in batch["inputs"] else 0)
        return batch

    with monkeypatch.context() as patch:
        patch.setattr(description.ModelDescription, "collate", counting)
        found = model.explain(rows)
    assert sum(texts_read) == len(rows) < len(texts_read)

    def probabilities(row, shown):
        hidden = {column: None for name in columns if name not in shown for column in columns[name]}
        return model.predict([row | hidden]).probabilities[0] if shown else prior

    prior = np.exp(model.statistics.prior_logits)
    for row, effects in zip(rows, found.effects_by_class, strict=True):
        present = [name for name in columns if row[columns[name][0]]]
        expected = by_every_order(functools.partial(probabilities, row), present)
        expected = [expected.get(name, np.zeros(3)) for name in columns]
        np.testing.assert_allclose(effects, expected, atol=1e-6)


def test_each_distinct_text_is_encoded_once_and_equals_the_whole_model(models, model, monkeypatch):
    notes = ["rain", None, "a farm, rain", "rain", "a farm", None, "a farm, rain"]
    rows = [FULL_ROW | {"note": note, "load": number} for number, note in enumerate(notes)]
    whole = copy.copy(models["run"])
    whole.towers = None
    forward, texts_read = model.towers.forward, []

    def counting(name, shape, batch):
        texts_read.extend(batch["inputs"][name]["length"].tolist())
        return forward(name, shape, batch)

    monkeypatch.setattr(model, "towers", dataclasses.replace(model.towers, forward=counting))
    found = model.predict(rows).probabilities
    assert sorted(length for length in texts_read if length > 1) == [3, 4, 6]  # Padding has 1.
    np.testing.assert_allclose(found, whole.predict(rows).probabilities, atol=1e-6)
    np.testing.assert_allclose(model.embed(rows), whole.embed(rows), atol=1e-5)
    assert len(np.unique(found[:, 0])) == len(rows)


def test_an_exports_towers_are_rebuilt_under_another_jax(trained, tmp_path):
    folder = shutil.copytree(trained.folder / "export", tmp_path / "copy")
    assert {path.name.split("-")[0] for path in folder.glob("*.jaxexport")} == {"tower", "reuse"}
    rebuilt = mmprompt_jax.load(using.replace_programs(folder, b"of another JAX"))
    expected = trained.models["run"].predict([FULL_ROW]).probabilities
    np.testing.assert_allclose(rebuilt.predict([FULL_ROW]).probabilities, expected, atol=1e-6)


def test_the_check_finds_a_fault_in_a_towers_program(trained):
    exported = mmprompt_jax.load(trained.folder / "export")
    forward = exported.towers.forward

    def slightly_off(name, shape, batch):
        return forward(name, shape, batch).at[:, 0].add(0.1)

    exported.towers = dataclasses.replace(exported.towers, forward=slightly_off)
    with pytest.raises(UserError, match="differ from the run's"):
        check.checked_difference(mmprompt_jax.load(trained.folder / "run"), exported)


def test_warming_up_leaves_out_only_the_shapes_that_are_costly_to_run(model, monkeypatch):
    shapes, shapes_run = model.towers.shapes, []
    costly = shapes[-1]._replace(length=shapes[-1].length + 1)
    monkeypatch.setattr(predictor, "MAX_TRIAL_TOKENS", costly.length - 1)
    monkeypatch.setattr(
        type(model.description.layout), "row_tokens", lambda self, group, length: length
    )
    forward = model.towers.forward

    def recording(name, shape, batch):
        shapes_run.append(shape)
        return forward(name, shape, batch)

    model = copy.copy(model)
    model.towers = dataclasses.replace(model.towers, forward=recording, shapes=[*shapes, costly])
    model.warm_up()
    assert set(shapes_run) == set(shapes)
