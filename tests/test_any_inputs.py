"""Whole runs on inputs of every kind, with tiny towers."""

import csv
import json

import jax
import numpy as np
import pytest

import mmprompt_jax
from data_pipelines import missing
from mmprompt_jax import UserError
from mmprompt_jax.cli import main
from mmprompt_jax.engine import named_outputs
from mmprompt_jax.engine.optimizer import split_params
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import RunFolder
from tests import media, tiny, tiny_language
from tests.data_pipelines.samples import encoded, write, write_csv

pytestmark = pytest.mark.long

TOWERS = tiny.ROOT / "tests/reference/towers"
INPUTS = (
    "photo=image,words=text:title+body,facts=table:price+brand,"
    "sight=video:clip,sound=audio:clip,taste=features"
)
NAMES = ("photo", "words", "facts", "sight", "sound", "taste")


def row_of(folder, n):
    """Every input shows the label. Of each eight rows, one clip is mute and one is absent."""
    rng, label = np.random.default_rng(n), n // 8 % 2
    pixels = rng.normal([[200, 50, 50], [50, 50, 200]][label], 20, (3, 16, 16, 3)).astype(np.uint8)
    tone = np.sin(np.arange(rng.integers(2000, 4000)) * [0.1, 1.5][label]) * rng.uniform(0.2, 0.6)
    tracks = [media.pictures(pixels[1:], "ffv1"), *[media.sound(tone)] * (n % 8 != 1)]
    write(folder / f"{n}.mkv", media.write("matroska", *tracks))
    write(folder / f"{n}.png", encoded(pixels[0]))
    return {
        "id": f"r{n}",
        "photo": f"{n}.png" * (n % 8 != 3),
        "title": ["dawn", "rain"][label],
        "body": " ".join(rng.choice(tiny.FILLER, n % 5)),
        "price": f"{10 * label + n % 7},5" * (n % 8 != 4),
        "brand": f"b{label + 2 * (n == 63)}",
        "clip": f"{n}.mkv" * (n % 8 != 2),
        "taste": json.dumps((1000 + 100 * label + rng.normal(0, 9, 3)).tolist()),
        "label": "ab"[label],
    }


@pytest.fixture(scope="module")
def listings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("listings")
    for split, numbers in ("train", range(32)), ("val", range(32, 48)), ("test", range(48, 64)):
        write_csv(folder / f"{split}.csv", [row_of(folder, n) for n in numbers])
    return folder


def overrides(listings, **changes):
    return {
        "data.path": str(listings),
        "data.inputs": INPUTS,
        "data.frames": 2,
        "data.image_size": 8,
        "data.max_text_length": 8,
        "backbone.image": str(TOWERS / "dinov2"),
        "backbone.audio": str(TOWERS / "whisper"),
        "prompt.length": 2,
        "train.batch_size": 8,
        "train.epochs": 4,
        "runtime.max_shapes": 1,
        "optimizer.head.learning_rate": 1e-2,
        **{key.replace("__", "."): value for key, value in changes.items()},
    }


def config(listings, **changes):
    changes = {"backbone.text": str(TOWERS / "bert"), **changes}
    return mmprompt_jax.load_config("table", overrides(listings, **changes))


@pytest.fixture(scope="module")
def run(listings, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("six") / "run"
    changes = {"lora.rank": 1, "calibration.temperatures": True, "missing.test.rate": 0.6}
    return workdir, mmprompt_jax.train(config(listings, **changes), workdir)


def test_six_inputs_learn_and_are_scored_in_seven_passes(run):
    workdir, results = run
    assert results["test"]["all"] == 1
    singles = [f"missing_{name}" for name in NAMES]
    absences = [f"without_{name}" for name in NAMES]
    counts = results["counts"]["test"]
    assert set(counts) == {"all", "complete", "missing_sight_sound", *singles, *absences}
    # Of the ten complete rows, six each lose another input.
    assert [counts[name] for name in absences] == [3, 1, 1, 3, 5, 1]
    assert list(results["every_case"]["test"]) == ["complete", *singles]
    logits = CaseLogits.load(RunFolder(workdir), "test").logits
    assert (logits.shape, np.isfinite(logits[..., 0]).sum()) == ((16, 7, 2), 10 * 7 + 6)

    curves = mmprompt_jax.evaluate(workdir, curve=True)["curves"]["test"]
    assert list(curves) == [*NAMES, "one"]
    page = mmprompt_jax.report(workdir).read_text()
    assert "All without sound" in page and ">price</td>" in page  # A table's columns are ranked.


def test_validation_rows_are_put_in_the_cases_that_lack_several_inputs(run, tmp_path):
    stored = CaseLogits.load(RunFolder(run[0]), "val")
    case = 0b111001  # It leaves the words and the facts, which every row has.
    row = row_of(tmp_path, 32 + 5)
    facts = {"brand": row["brand"], "price": row["price"]}
    found = mmprompt_jax.load(run[0]).predict(texts=f"dawn\n{row['body']}", inputs={"facts": facts})
    odds = np.exp(stored.in_case(case))
    assert np.isfinite(odds).all() and np.isnan(stored.in_case(0b000011)[1]).all()
    np.testing.assert_allclose(found.probabilities[0], odds[5] / odds[5].sum(), atol=1e-5)


def test_inputs_of_a_kind_share_a_tower_and_have_their_own_prompts_and_lora(run):
    params = mmprompt_jax.load(run[0]).run.params
    assert set(params["backbone"]) == {"text", "image", "audio", "facts_table"}
    assert set(params["prompts"]) == {"photo", "words", "sight", "sound"}
    assert {len(table) for table in params["prompts"].values()} == {1 + len(NAMES)}
    assert np.abs(params["lora"]["photo_up"] - params["lora"]["sight_up"]).max() > 1e-3
    # Without a photo its tower counts for nothing, so that absence's prompt was never reached.
    reached = np.asarray(params["prompts"]["photo"]).any((1, 2, 3))
    assert reached.tolist() == [True, False, *[True] * 5]


def test_predict_gives_evaluates_probabilities_from_raw_files(run, listings, tmp_path, capsys):
    workdir, output = run[0], tmp_path / "out.csv"
    stored, predictor = CaseLogits.load(RunFolder(workdir), "test"), mmprompt_jax.load(workdir)

    def expected(cases):
        odds = np.exp(predictor.run.calibration.temper(stored.select(cases), cases))
        return odds / odds.sum(1, keepdims=True)

    command = ["predict", f"--workdir={workdir}"]
    assert main.run([*command, f"--input={listings / 'test.csv'}", f"--output={output}"]) == 0
    rows = list(csv.DictReader(output.read_text().splitlines()))
    assert [x["case"] for x in rows[:4]] == [
        "complete", "missing_sound", "missing_sight_sound", "missing_photo",
    ]  # fmt: skip
    found = [[float(x["p_a"]), float(x["p_b"])] for x in rows]
    np.testing.assert_allclose(found, expected(stored.index.cases), atol=1e-5)

    row, clip = row_of(tmp_path, 48), tmp_path / "48.mkv"
    inputs = {"facts": {"brand": "b0", "price": 6.5}, "sight": clip, "sound": clip.read_bytes()}
    one = predictor.predict(tmp_path / "48.png", f"dawn\n{row['body']}", inputs=inputs)
    cases = np.where(stored.index.cases, stored.index.cases, 1 << NAMES.index("taste"))
    np.testing.assert_allclose(one.probabilities[0], expected(cases)[0], atol=1e-5)

    cells = [f"--cell={key}={row[key]}" for key in ("title", "body", "price", "brand")]
    assert main.run([*command, *cells, f"--cell=clip={clip}", f"--image={tmp_path}/48.png"]) == 0
    assert f"a (missing_taste)\n  {one.probabilities[0, 0]:.4f}  a" in capsys.readouterr().out
    assert main.run([*command, "--cell=prize=3"]) == 1
    assert "Did you mean 'price'" in capsys.readouterr().err


@pytest.mark.parametrize(("sharing", "rows"), [("case", 7), ("modality", 6), ("pool", 12)])
def test_every_way_to_share_prompts_traces_without_a_row_for_each_case(listings, sharing, rows):
    changes = {"prompt.kind": "attention", "prompt.length": 8, "prompt.sharing": sharing}
    model = mmprompt_jax.Setup(config(listings, **changes)).engine.model
    prompts = jax.eval_shape(model.initialise, jax.random.key(0))["prompts"]
    for name in ("photo", "words", "sight", "sound"):
        assert prompts[name].shape[0] == rows


def test_towers_that_no_method_tunes_are_reused_as_tracing_them_would_allow(listings, monkeypatch):
    model = mmprompt_jax.Setup(config(listings, prompt__kind="none")).engine.model
    params = jax.eval_shape(model.initialise, jax.random.key(0))
    assert named_outputs._has_untuned_towers(model)
    found = named_outputs.reusable_towers(model, params)
    assert list(found) == ["photo", "words", "sight", "sound"]
    monkeypatch.setattr(named_outputs, "_has_untuned_towers", lambda model: False)
    assert found == named_outputs.reusable_towers(model, params)


def test_shapes_do_not_multiply_over_the_cases(listings):
    setup = mmprompt_jax.Setup(config(listings, runtime__max_shapes=8, train__batch_size=32))
    layout, budget = setup.engine.model.layout, setup.engine.cost_model
    packer = setup.sampler.packer(layout, budget, steps=1000, limit=8)
    planned = list(setup.sampler.micro_batches(range(50), layout, packer))
    assert len({case for micro in planned for case in micro.cases}) > 30
    assert len(packer.shapes) <= 2


def test_a_language_model_answers_a_fixed_question_about_raw_clips(listings, tmp_path):
    changes = {
        "data.inputs": "sight=video:clip,sound=audio:clip",
        "data.template": "what is it",
        "data.bad_rows": "skip",
        "backbone.name": str(tiny_language.write_bert(tmp_path / "bert")),
        "backbone.dropout": 0.0,
        "prompt.kind": "none",
        "query.gate_start": 1.0,
        "query.adapter_factor": 0,
        "optimizer.adapters.learning_rate": 2e-2,
        "train.epochs": 8,
    }
    settings = mmprompt_jax.load_config("qap/table", overrides(listings, **changes))
    results = mmprompt_jax.train(settings, tmp_path / "run")
    assert results["test"]["all"] == 1
    assert results["mean_tokens"] == len(tiny_language.tokenizer().encode(settings.data.template))
    assert list(results["counts"]["test"]) == ["all", *missing.case_names(("sight", "sound"))]
    predictor = mmprompt_jax.load(tmp_path / "run")
    assert (
        "towers"
        not in split_params(predictor.run.engine.model, predictor.run.params)[0]["backbone"]
    )
    found = predictor.predict(inputs={"sight": [listings / "48.mkv", listings / "56.mkv"]})
    assert (found.cases, found.labels) == (["missing_sound"] * 2, ["a", "b"])


def test_a_table_alone_needs_no_pretrained_model(listings, tmp_path):
    inputs = {"data.path": str(listings), "data.inputs": "facts=table:price+brand"}
    settings = mmprompt_jax.load_config("table", inputs | {"backbone.name": ""})
    assert mmprompt_jax.train(settings, tmp_path)["test"] == {"all": 1, "complete": 1}
    facts = [{"price": "1,5", "brand": "b0"}, {"price": 15, "brand": "never seen"}]
    assert mmprompt_jax.load(tmp_path).predict(inputs={"facts": facts}).labels == ["a", "b"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"backbone.audio": ""}, "needs a model in backbone.audio"),
        (
            {"backbone.name": str(tiny.BACKBONE), "backbone.text": "", "backbone.image": ""},
            "ViLT reads one text and then one image",
        ),
        ({"data.categories": "brend"}, "Did you mean 'brand'"),
    ],
)
def test_a_model_that_does_not_fit_the_inputs_is_refused(listings, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        mmprompt_jax.train(config(listings, **changes), tmp_path)
