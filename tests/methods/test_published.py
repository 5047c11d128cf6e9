"""What the authors' numbers do not cover: memories, start values, refusals and whole runs."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from sklearn.cluster import KMeans

import mmprompt_jax
from data_pipelines.batching.memory import MemorySplit
from data_pipelines.batching.shaping import Shape
from data_pipelines.dataset import IMAGE_TEXT, Row, Task
from mmprompt_jax import UserError
from mmprompt_jax.config import sections
from mmprompt_jax.config.settings import OptimizerSettings
from mmprompt_jax.engine import assemble, auxiliary
from mmprompt_jax.engine.optimizer import Hyperparameters, merge_params, split_params
from mmprompt_jax.experiments import grid
from mmprompt_jax.methods.aoept import Aoept
from mmprompt_jax.methods.ragpt import Ragpt
from mmprompt_jax.methods.vectors import k_means
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.training import loop
from tests import harness, tiny
from tests.runs.test_resuming import stop_after_call

TOWERS = tiny.ROOT / "tests/reference/towers"
CLIP = str(TOWERS / "clip")
PAIR = {
    "backbone.name": "",
    "backbone.text": str(TOWERS / "bert"),
    "backbone.image": str(TOWERS / "dinov2"),
    "data.image_size": 12,
    "data.max_unknown_share": 1.0,
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def config_of(table, *methods, **changes):
    """Three steps, on a table that hides half of the modalities in training."""
    values = tiny.overrides(table, prompt__kind="none", train__max_steps=3, train__test=False)
    values |= {"missing.resample": False, "missing.train.rate": 0.5, "ragpt.retriever": CLIP}
    values |= {f"{method}.enabled": True for method in methods}
    return mmprompt_jax.load_config("table", values | changes)


@pytest.mark.parametrize(
    ("methods", "changes"),
    [
        (("dcp", "mora", "generation"), PAIR | {"dcp.length": 1}),
        (("aoept", "ragpt"), {"ragpt.layer": 0}),
    ],
    ids=["towers", "vilt"],
)
@pytest.mark.long
def test_they_train_resume_and_predict_without_the_data(methods, changes, table, tmp_path):
    data, run = shutil.copytree(table, tmp_path / "data"), tmp_path / "run"
    config = config_of(table, *methods, **changes, **{"data.path": str(data), "aoept.centres": 4})
    for key in filter(config.backbone.get, ("name", "text", "image")):  # One layer compiles faster.
        folder = shutil.copytree(config.backbone[key], tmp_path / key)
        sizes = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 1}
        (folder / "config.json").write_text(json.dumps(sizes))
        config.backbone[key] = str(folder)
    mmprompt_jax.train(config, tmp_path / "undisturbed")
    with pytest.MonkeyPatch.context() as patches, pytest.raises(mmprompt_jax.Stopped):
        stop_after_call(loop, "train_step", 1)(patches.setattr)
        mmprompt_jax.train(config, run)
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(Aoept, "remember", lambda *_: pytest.fail("It is to be read back."))
        results = mmprompt_jax.train(config, run)
    assert results["resumed_from_step"] == 1 and all(results["parameters"][x] for x in methods)
    first, second = (json.loads(x.read_text()) for x in tmp_path.glob("*/history.json"))
    assert first["losses"] == second["losses"] and first["validations"] == second["validations"]

    shutil.rmtree(data)
    predictor, image = mmprompt_jax.load(run), table / "images/test0.png"
    texts, images = ["dawn a", None, "dawn a"], [image, image, None]
    found = predictor.predict(texts=texts, images=images).probabilities
    again = predictor.predict(texts=texts[::-1], images=images[::-1]).probabilities
    np.testing.assert_allclose(found, again[::-1], atol=1e-6)
    assert len(np.unique(found[:, 0])) == 3
    if "ragpt" in methods:
        with pytest.MonkeyPatch.context() as patches, pytest.raises(UserError, match="has changed"):
            patches.setattr(auxiliary.AuxiliaryLayout, "consulted", "another")
            mmprompt_jax.load(run)
        (run / "memories.npz").unlink()
        with pytest.raises(UserError, match=r"memories\.npz is missing"):
            mmprompt_jax.load(run)


def test_mora_starts_from_the_norms_and_dcp_from_equal_links(table, rng):
    changes = {"data.inputs": "words=text:text,photo=image:image", "dcp.layers": 2}
    setup = mmprompt_jax.Setup(config_of(table, "dcp", "mora", **PAIR, **changes))
    shapes = jax.eval_shape(setup.engine.model.initialise, jax.random.key(0))
    setup.unprepared = jax.tree.map(
        lambda x: rng.random(x.shape), split_params(setup.engine.model, shapes)[0]
    )
    mora, dcp = setup.trainable["mora"], setup.trainable["dcp"]
    for own, tower in ("words", "text"), ("photo", "image"):
        last = setup.pretrained.weights["backbone"][tower]["encoder"]["layer_1"]
        norms = [[np.linalg.norm(last[name]["kernel"], axis=1) for name in ("query", "key")]]
        for name in "shared_magnitude", "own_magnitude":
            np.testing.assert_allclose(mora[f"{own}_{name}"], norms, rtol=1e-5)
        harness.assert_close(dcp[f"{own}_chain_1"], dcp[f"{own}_chain_0"], tolerance=0)


@pytest.mark.parametrize("method", ["dcp", "mora"])
def test_without_their_linear_head_they_give_the_usual_one_outputs_of_unit_size(method):
    values = {"prompt.kind": "none", f"{method}.enabled": True, f"{method}.linear_head": False}
    engine, pretrained = harness.build(PAIR | values | {"data.max_text_length": 8})
    assert engine.model.module.head.hidden == 2 * engine.model.module.backbone.width
    params = merge_params(*harness.random_parameters(engine, pretrained))
    split = harness.random_split(pretrained)
    complete = np.flatnonzero(split.index.cases == 0)
    batch = harness.arrays(engine, split, Shape(0, len(complete), 32), complete)

    def features(network, batch, mode):
        return network.backbone(network.context(batch, mode))

    found = jax.jit(lambda params: engine.apply(params, batch, method=features))(params)
    np.testing.assert_allclose(np.square(found).mean(-1), np.ones(len(complete)), rtol=1e-4)


def test_the_cache_of_frozen_outputs_leaves_mora_its_stand_ins(table):
    setup = mmprompt_jax.Setup(config_of(table, "mora", **PAIR, **{"backbone.dropout": 0.0}))
    params = merge_params(*harness.random_parameters(setup.engine, setup.pretrained))
    cases, plain = setup.cases("val", 0), (setup.engine, setup.dataset.splits["val"])
    params = setup.engine.place_frozen(params)
    fed = setup.cache.attach(setup.engine, params, plain[1], np.arange(len(cases)), cases)
    logits = [harness.logits_of(x, params, split, cases) for x, split in (fed, plain)]
    harness.assert_close(*logits)


def logits_of(engine, params, split, length, positions=range(6), **changes):
    batch = harness.arrays(engine, split, Shape(0, len(positions), length), np.array(positions))
    apply = jax.jit(dataclasses.replace(engine, **changes).apply, static_argnums=2)
    return np.asarray(apply(params, batch, engine.accelerated).logits)


def test_moras_dropout_and_dcps_prompts_are_the_same_on_the_fast_and_the_padded_path():
    values = {"mora.enabled": True, "mora.dropout": 0.5, "dcp.enabled": True, "dcp.layers": 2}
    values |= {"backbone.name": CLIP, "backbone.dropout": 0.0, "prompt.length": 1}
    engine, pretrained = harness.build(values)
    params = merge_params(*harness.random_parameters(engine, pretrained))
    examples = harness.random_split(pretrained).examples
    split = MemorySplit.of([*examples[:5], examples[0]], IMAGE_TEXT, np.zeros(6, int))
    padded = logits_of(engine, params, split, 20, padded=True)
    fast = logits_of(dataclasses.replace(engine, accelerated=True), params, split, 11, [5, 2, 1])
    harness.assert_close(fast, padded[[5, 2, 1]])
    assert np.abs(padded[0] - padded[5]).max() > 1e-3  # The same example under another id.


@pytest.fixture(scope="module")
def retrieving(table):
    setup = mmprompt_jax.Setup(config_of(table, "ragpt", **{"ragpt.label_neighbours": 44}))
    return setup, jax.device_get(setup.memories["ragpt"]["memory"])


def test_ragpts_memory_is_blind_to_hidden_modalities(retrieving):
    setup, memory = retrieving
    train, cases = setup.dataset.splits["train"], setup.cases("train", 0)
    assert memory["shows"].tolist() == [[case != 1, case != 2] for case in cases]
    assert np.bincount(cases).tolist() == [22, 11, 11]

    def remembered(is_changed):
        """From a split in which the chosen texts and images are others."""
        examples = [dict(x) for x in train.read((n, 0) for n in range(44))]
        for example, case in zip(examples, cases, strict=True):
            for bit, name in enumerate(IMAGE_TEXT):
                if is_changed(case >> bit & 1):
                    example[name] = example[name] // 2
        other = mmprompt_jax.Setup(setup.settings, setup.resources)
        splits = {"train": MemorySplit(examples, IMAGE_TEXT, train.index)}
        other.dataset = dataclasses.replace(setup.dataset, splits=splits)
        return jax.device_get(other.memories["ragpt"]["memory"])

    jax.tree.map(np.testing.assert_array_equal, remembered(lambda hidden: hidden), memory)
    changed = remembered(lambda hidden: not hidden)
    assert all((changed[name] != memory[name]).any() for name in ("tokens", "images"))


def test_ragpt_finds_the_nearest_rows_but_never_the_row_itself(retrieving):
    setup, memory = retrieving
    method, shows = setup.engine.model.methods["ragpt"], memory["shows"]

    @jax.jit
    def search(batch):
        context = Context(setup.module.problem, batch)
        return method.apply({"params": {"memory": memory}}, context, method="search")

    for batch, own in zip(setup.batches(), setup.sampler.batches(0), strict=True):
        found = jax.device_get(search(batch))
        for row, position in enumerate(own):
            for wanted, count in ("text", 5), ("image", 5), ("labels", 44):
                by = int(shows[position, 1] if wanted != "text" else not shows[position, 0])
                keys = memory["keys"][IMAGE_TEXT[by]]
                allowed = shows[:, by] & (np.arange(44) != position)
                allowed &= wanted == "labels" or shows[:, int(wanted == "image")]
                rows, real = (x[row] for x in found[wanted])
                assert allowed[rows[real]].all()
                cosines = keys @ keys[position]  # Not the rows, since equal texts tie.
                nearest = np.sort(cosines[allowed])[::-1][:count]
                np.testing.assert_allclose(cosines[rows[real]], nearest, atol=1e-5)


def test_ragpt_ignores_padding_in_its_own_text_and_its_neighbours(retrieving):
    setup, memory = retrieving
    engine, split = setup.engine, harness.random_split(setup.pretrained)
    params = merge_params(*harness.random_parameters(engine, setup.pretrained))
    padding = np.arange(16) >= memory["length"][:, None]
    memories = memory, memory | {"tokens": np.where(padding, 9, memory["tokens"])}
    first, second = (merge_params(params, {"ragpt": {"memory": x}}) for x in memories)
    own = [0, 2, 3, 5]  # Those with a text, which is shorter than the limit.
    fast = logits_of(dataclasses.replace(engine, accelerated=True), first, split, 15, own)
    harness.assert_close(fast, logits_of(engine, second, split, 21, padded=True)[own])


def test_the_retriever_gives_the_towers_own_outputs(retrieving):
    _, memory = retrieving
    engine, pretrained = harness.build(
        {"backbone.name": CLIP, "prompt.kind": "none", "backbone.dropout": 0}
    )
    train = retrieving[0].dataset.splits["train"]
    row = int(memory["shows"].all(1).argmax())
    (example,) = train.read([(row, 0)])
    inputs = {"text": train.text(row), "image": example["image"]}
    encoded = pretrained.preprocessor(pretrained.tokenizer).encode(Row("", inputs))
    split = MemorySplit.of([encoded.example], IMAGE_TEXT, np.zeros(1, int))
    batch = harness.arrays(engine, split, Shape(0, 1, 20), np.arange(1))
    features = jax.jit(lambda: engine.apply(pretrained.weights, batch, method="features")[0])()
    for name, own in zip(IMAGE_TEXT, np.split(features[0], 2), strict=True):
        harness.assert_close(memory["keys"][name][row], own / np.linalg.norm(own))


def test_k_means_does_as_well_as_scikit_learns(rng):
    points = (rng.normal(size=(12, 1, 6)) * 3 + rng.normal(size=(12, 25, 6)) + 500).reshape(-1, 6)
    centres = k_means(points.astype(np.float32), 12, rng)
    inertia = np.square(points[:, None] - centres).sum(-1).min(1).sum()
    assert inertia == pytest.approx(
        KMeans(12, n_init=10, random_state=0).fit(points).inertia_, 0.02
    )
    assert k_means(np.ones((9, 2), np.float32), 3, rng).tolist() == [[1, 1]] * 3
    assert k_means(np.ones((0, 2), np.float32), 3, rng).tolist() == [[0, 0]]


def test_aoept_skips_a_modality_that_fewer_than_two_rows_have(rng):
    anchors, targets = rng.normal(size=(2, 4, 2, 1, 3))
    present = np.array([[1, 1], [1, 0], [1, 0], [1, 1]])
    loss = jax.jit(lambda *x: Aoept(consistency=1).batch_loss(*x))(
        (anchors, targets, present), np.arange(4) < 3
    )
    scores = anchors[:3, 0, 0] @ targets[:3, 0, 0].T
    assert loss == pytest.approx(np.mean(np.log(np.exp(scores).sum(1)) - np.diag(scores)), 1e-5)


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("dcp", {}, "DCP needs exactly two"),
        ("mora", {}, "MoRA needs exactly two"),
        ("generation", {}, "Generation needs a tower"),
        ("aoept", PAIR, "AOEPT needs a ViLT"),
        ("ragpt", PAIR, "RAGPT needs a ViLT"),
        ("dcp", PAIR | {"dcp.layers": 3}, "dcp.layers is 3, but an encoder here has only 2"),
        ("ragpt", {"ragpt.layer": 2}, "the layers are 0 to 1"),
        ("ragpt", {"backbone.trainable": True}, "not with backbone.trainable"),
        ("ragpt", {"ragpt.retriever": str(TOWERS / "bert")}, "only clip or siglip"),
    ],
)
def test_what_does_not_suit_is_refused_before_the_data_is_read(method, changes, message, table):
    with pytest.raises(UserError, match=message):
        mmprompt_jax.Setup(config_of(table, method, **changes))


def test_ragpt_refuses_a_regression():
    problem = Problem(Task("regression", ("value",), "mae"), IMAGE_TEXT, {})
    with pytest.raises(UserError, match="regression"):
        Ragpt().head(None, problem, None)


@pytest.mark.parametrize(("name", "count"), [("dcp", 5_815_552), ("mora", 61_440)])
def test_on_clips_real_sizes_they_have_the_authors_parameter_counts(name, count, tmp_path):
    shutil.copytree(CLIP, tmp_path / "clip")
    sizes = {"model_type": "clip", "text_config": {}, "vision_config": {"patch_size": 16}}
    (tmp_path / "clip/config.json").write_text(json.dumps(sizes))
    config = mmprompt_jax.load_config(f"methods/{name}", {"backbone.name": tmp_path / "clip"})
    model = harness.build(config)[0].model
    assert model.module.backbone.encoders["image"] == dataclasses.replace(
        EncoderSpec(768, 12, 12, 3072, 1e-5, pre_norm=True), activation="quick_gelu"
    )
    params, _ = split_params(model, jax.eval_shape(model.initialise, jax.random.key(0)))
    probes = 3 * 12 * (768 + 512) * (name == "dcp")  # The authors do not train them.
    assert assemble.count_params(params) - assemble.count_params(params["head"]) - probes == count


def test_the_cosine_schedule():
    rates = [
        float(Hyperparameters({}, 2, 8, OptimizerSettings(schedule="cosine")).lr_factor(n))
        for n in (0, 1, 2, 4, 6, 10)
    ]
    assert rates == pytest.approx([0, 0.5, 1, (1 + 0.5**0.5) / 2, 0.5, 0], abs=1e-6)


@pytest.mark.parametrize("name", ["dcp", "mora", "aoept", "ragpt"])
def test_a_methods_config_suits_any_dataset(name):
    for dataset in "mmimdb", "food101", "hateful_memes", "table":
        for cell in grid.expand(f"methods/{name}", {"data.name": dataset}).cells:
            cell.settings.data.refuse_unused()
            assert [x.lower() for x in sections.titles(cell.settings)] == [name]


def test_the_comparison_has_every_method_that_suits_a_backbone_under_one_protocol():
    def titles(overrides):
        cells = [cell.settings for cell in grid.expand("methods/compare", overrides).cells]
        assert len({(x.data, x.missing, x.train, x.calibration, x.seed) for x in cells}) == 1
        return [title for settings in cells for title in sections.titles(settings)]

    on_towers, on_vilt = titles(PAIR), titles({"backbone.name": str(tiny.BACKBONE)})
    assert on_towers[-4:] == ["DCP", "MoRA", "Generation", "DPL"]
    assert on_vilt[-2:] == ["AOEPT", "RAGPT"]
    assert on_towers[:-4] == on_vilt[:-2] and titles({}) == on_towers + on_vilt
