"""Whole runs on inputs of every kind, with the cache and without."""

import csv
import json
import shutil

import numpy as np
import pytest

import mmprompt_jax
from data_pipelines.batching.batches import MicroBatch
from data_pipelines.batching.shaping import Shape
from data_pipelines.store.stored import StoredSplit
from mmprompt_jax.cli import main
from mmprompt_jax.engine.activation_cache import ActivationCache
from mmprompt_jax.engine.inference import forward
from mmprompt_jax.engine.optimizer import merge_params
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import RunFolder
from tests import harness, test_any_inputs, tiny_language
from tests.test_any_inputs import TOWERS, overrides

listings = test_any_inputs.listings

QUICK = {"backbone.dropout": 0.0, "train.epochs": 1, "runtime.token_budget": 4096}
FAST = QUICK | {"backbone.text": str(TOWERS / "bert"), "prompt.kind": "none"}
# So that each step reads the outputs, and the stored logits give the probabilities.
FAST |= {"head.stack": False, "calibration.temperatures": False}


def train(listings, workdir, name="recipes/fast", **changes):
    config = mmprompt_jax.load_config(name, overrides(listings, **changes))
    mmprompt_jax.train(config, workdir)
    return outcome(workdir)


def outcome(workdir):
    losses = json.loads((workdir / "history.json").read_text())["losses"]
    stored = CaseLogits.load(RunFolder(workdir), "test")
    return np.array(losses), np.nan_to_num(stored.logits)


@pytest.fixture(scope="module")
def cached(listings, tmp_path_factory):
    """The folder of a run of the fast recipe, and its settings."""
    folder = tmp_path_factory.mktemp("cached")
    changes = FAST | {"data.cache_dir": str(folder / "cache")}
    train(listings, folder / "run", **changes)
    return folder, changes


def test_a_run_is_the_plain_one(listings, cached, tmp_path):
    folder, changes = cached
    assert len(list(folder.glob("cache/outputs/output-*"))) == 4
    plain = train(listings, tmp_path, **changes, runtime__cache_outputs=False)
    harness.assert_close(outcome(folder / "run"), plain)


def test_predict_gives_from_raw_files_what_the_cache_gave(listings, cached):
    workdir = cached[0] / "run"
    stored = CaseLogits.load(RunFolder(workdir), "test")
    odds = np.exp(stored.select(stored.index.cases))
    output = cached[0] / "predicted.csv"
    command = [f"--workdir={workdir}", f"--input={listings / 'test.csv'}", f"--output={output}"]
    assert main.run(["predict", *command]) == 0
    rows = csv.DictReader(output.read_text().splitlines())
    found = [[float(row["p_a"]), float(row["p_b"])] for row in rows]
    np.testing.assert_allclose(found, odds / odds.sum(1, keepdims=True), atol=1e-5)


def test_the_next_seed_and_evaluate_read_no_record_and_run_no_encoder(
    listings,
    cached,
    tmp_path,
    monkeypatch,
):
    monkeypatch.delattr(StoredSplit, "_run_pipeline")
    monkeypatch.delattr(ActivationCache, "_run_backbone")
    _, logits = train(listings, tmp_path, **cached[1] | {"head.kernel": True}, seed=1)
    shutil.rmtree(tmp_path / "logits")
    mmprompt_jax.evaluate(tmp_path)
    np.testing.assert_array_equal(outcome(tmp_path)[1], logits)


def assert_cached_logits_agree(listings, cache_dir, name, changes):
    """Compares a config's logits on video and sound, with the cache and without."""
    changes = QUICK | changes
    changes |= {"data.inputs": "sight=video:clip,sound=audio:clip", "data.bad_rows": "skip"}
    changes |= {"data.cache_dir": str(cache_dir)}
    setup = mmprompt_jax.Setup(mmprompt_jax.load_config(name, overrides(listings, **changes)))
    trainable, _ = harness.random_parameters(setup.engine, setup.pretrained)
    params = merge_params(setup.frozen, trainable)
    split = setup.dataset.splits["val"]
    positions = np.arange(len(split.index))
    cases = split.index.cases
    cached = setup.cache.attach(setup.engine, params, split, positions, cases, training=True)
    assert len(cached[0].model.layout.activations) == 2

    def logits(engine, split):
        length = int(engine.model.layout.sizes(split.index, cases).lengths.max())
        ((_, batch),) = engine.load(split, [MicroBatch(Shape(0, 16, length), positions, cases)])
        return np.asarray(forward(params, batch, engine, "__call__"))

    harness.assert_close(logits(*cached), logits(setup.engine, split))


def test_video_and_sound_are_cached_below_late_prompts(listings, tmp_path):
    late = {"prompt.kind": "input", "prompt.first_layer": 1, "prompt.last_layer": 1}
    assert_cached_logits_agree(listings, tmp_path, "recipes/fast", late)
    assert len(list(tmp_path.glob("outputs/layers-*"))) == 2


@pytest.fixture(scope="module")
def language_folder(tmp_path_factory):
    """Holds a language model, and a cache that all the ways of querying it share."""
    folder = tmp_path_factory.mktemp("language")
    tiny_language.write_bert(folder / "bert")
    return folder


@pytest.mark.parametrize(
    "kind",
    ["linear"]
    + [
        pytest.param(kind, marks=pytest.mark.slow)
        for kind in ("attention", "concat", "flamingo", "qformer")
    ],
)
def test_video_and_sound_are_cached_for_a_language_model(listings, language_folder, kind):
    changes = {"backbone.name": str(language_folder / "bert"), "backbone.dropout": 0.1}
    changes |= {"data.template": "what is it", "prompt.kind": "none"}
    changes |= {"query.kind": kind, "query.gate_start": 1.0}
    assert_cached_logits_agree(listings, language_folder / "cache", "qap/table", changes)
    assert len(list(language_folder.glob("cache/outputs/output-*"))) == 2
