"""Methods that train on the unmasked rows: what they get, and that scoring never sees those."""

import dataclasses
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from scipy import special, stats

import mmprompt_jax
from data_pipelines import missing
from data_pipelines.batching import batches, unmasked
from data_pipelines.batching.batches import PACKS, MicroBatch
from data_pipelines.batching.memory import MemorySplit
from data_pipelines.batching.sampler import Sampler
from data_pipelines.batching.shaping import CostModel, Shape
from data_pipelines.dataset import IMAGE_TEXT, Dataset, FeatureSpec, Row, Task
from mmprompt_jax import Method, UserError
from mmprompt_jax.config import to_settings
from mmprompt_jax.engine.optimizer import merge_params
from mmprompt_jax.engine.resources import Resources
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.method import ForwardPass
from mmprompt_jax.models.network import Child
from mmprompt_jax.planning import programs, stages
from mmprompt_jax.planning.arithmetic import Arithmetic
from mmprompt_jax.planning.planned_setup import PlannedSetup
from mmprompt_jax.planning.target import Target
from mmprompt_jax.runs import masks
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import RunFolder
from mmprompt_jax.runtime import mesh
from mmprompt_jax.tasks import objectives
from mmprompt_jax.training import loop, step
from tests import harness, tiny, tiny_language
from tests.data_pipelines.test_sampler import LAYOUT, LOADS
from tests.methods.test_published import PAIR

EXAMPLE = tiny.ROOT / "examples/new_method"
SelfDistillation = runpy.run_path(str(EXAMPLE / "distillation.py"))["SelfDistillation"]


@settings(max_examples=6)
@given(
    real_cases=st.lists(st.sampled_from([0, 0, 0, 1, 2]), min_size=3, max_size=9),
    is_packed=st.booleans(),
    devices=st.integers(1, 2),
)
def test_a_batch_has_each_example_masked_and_as_it_really_is(real_cases, is_packed, devices):
    examples = []
    for number, case in enumerate(real_cases):
        whole = {"text": np.full(number + 2, 7), "image": np.full((4, 4, 3), number + 1, np.uint8)}
        examples.append(missing.hide(whole, case, IMAGE_TEXT))
    split = MemorySplit.of(examples, IMAGE_TEXT, labels=np.arange(len(examples)))
    sampler = Sampler(split.index, IMAGE_TEXT, lambda seed: split.index.cases, True, 5, seed=1)
    layout = unmasked.UnmaskedLayout(LAYOUT)
    encoders = layout.encoder_costs(LOADS) if is_packed else ()
    cost_model = CostModel(64, 4, devices, layout.row_tokens, encoders=encoders)
    packer = sampler.packer(layout, cost_model, steps=4, limit=1)
    loader = batches.Loader(unmasked.UnmaskedSplit(split), layout, devices, np.arange, dict)

    for micro in sampler.micro_batches(range(4), layout, packer):
        batch = loader.one(micro)
        second = unmasked.unmasked_batch(batch)
        assert "label" not in second
        for view, cases in (batch, micro.cases), (second, np.take(real_cases, micro.positions)):
            assert view["case"][micro.rows].tolist() == cases.tolist()
            for row, number, case in zip(micro.rows, micro.positions, cases, strict=True):
                if case != 1:
                    assert view["inputs"]["text"]["length"][row] == number + 2
                if case != 2:
                    assert (view["inputs"]["image"]["patches"][row] == number + 1).all()
                elif "image" in view["inputs"]:
                    assert not view["inputs"]["image"]["patches"][row].any()
            for name, (pack, is_read) in view.get(PACKS, {}).items():
                if name in IMAGE_TEXT:
                    has_input = cases >> IMAGE_TEXT.index(name) & 1 == 0
                    assert is_read[micro.rows].tolist() == has_input.tolist()
                    assert is_read.reshape(devices, -1).sum(1).max() <= pack.sequences


@pytest.mark.parametrize("kind", ["single_label", "multi_label", "regression"])
def test_the_examples_loss_is_a_divergence_on_the_rows_that_hide_something(kind):
    student, teacher = np.random.default_rng(0).normal(0, 2, (2, 3, 4))
    problem = Problem(Task(kind, ("",) * 4, "loss"), IMAGE_TEXT, {})

    def loss(student, teacher):
        masked = ForwardPass(Context(problem, {"case": np.array([1, 0, 2])}), None, student)
        second = ForwardPass(Context(problem, {"case": np.array([0, 0, 2])}), None, teacher)
        return SelfDistillation(0.5, 3.0).unmasked_loss(masked, second)

    if kind == "single_label":
        expected = 9 * stats.entropy(
            special.softmax(teacher[0] / 3), special.softmax(student[0] / 3)
        )
    elif kind == "multi_label":
        p, q = special.expit(teacher[0] / 3), special.expit(student[0] / 3)
        expected = 9 * stats.entropy([p, 1 - p], [q, 1 - q]).mean()
    else:
        expected = abs(student[0, 0] - teacher[0, 0])
    np.testing.assert_allclose(jax.jit(loss)(student, teacher), [expected / 2, 0, 0], rtol=1e-4)


class TwoSensors(Resources):
    """Gives 12 rows of two vectors in each split. `noise` changes only what is hidden."""

    def __init__(self, config, noise):
        super().__init__()
        self.settings = to_settings(config)
        self.noise = noise

    def dataset(self, settings, preprocessor):
        rng = np.random.default_rng(0)
        names = ("left", "right")
        splits = {}
        for name in ("train", "val", "test"):
            values = rng.normal(size=(12, 2, 1, 3)).astype(np.float32)
            examples = [dict(zip(names, row, strict=True)) for row in values]
            splits[name] = MemorySplit.of(examples, names, np.arange(12, dtype=np.int32) % 3)
            cases = masks.cases_of(self.settings, splits[name].index, names, name, 0)
            for bit in range(2):
                values[cases >> bit & 1 == 1, bit] += self.noise
        features = tuple(FeatureSpec(name, 1, (0.0,) * 3, (1.0,) * 3) for name in names)
        return Dataset(harness.THREE_CLASSES, names, splits, f"{self.noise}", {}, features=features)


def test_a_hidden_input_changes_the_loss_and_never_a_scored_logit(tmp_path, monkeypatch):
    """The learning rate is 0, so that both runs score with the same parameters."""
    values = {
        "data.name": "table",
        "data.path": str(tiny_language.write_csv(tmp_path / "unread.csv", [])),
        "data.inputs": "left=features,right=features",
        "backbone.text": "",
        "backbone.image": "",
        "optimizer.head.learning_rate": 0.0,
        "train.max_steps": 1,
    }
    config = mmprompt_jax.load_config(EXAMPLE / "compare.py", values)
    validated = []
    summarize = mmprompt_jax.Setup.summarize

    def keep_logits(setup, split, logits):
        validated.append(logits)
        return summarize(setup, split, logits)

    monkeypatch.setattr(mmprompt_jax.Setup, "summarize", keep_logits)

    def run(noise):
        logged = {}
        resources = TwoSensors(config, noise)
        folder = RunFolder(tmp_path / str(noise))
        mmprompt_jax.train(config, folder.path, resources, lambda found, _: logged.update(found))
        stored = CaseLogits.load(folder, "test")
        cases = masks.cases_of(resources.settings, stored.index, ("left", "right"), "test", 0)
        (added,) = [value for name, value in logged.items() if "distillation" in name]
        return logged["train/loss"], added, validated.pop(), stored.select(cases), stored.logits

    loss, added, val, test, every_case = run(noise=0)
    new_loss, new_added, new_val, new_test, new_every_case = run(noise=5)
    assert abs(new_added - added) > 0.1 * added > 0
    assert new_loss - new_added == pytest.approx(loss - added, rel=1e-6)
    np.testing.assert_array_equal(new_val, val)
    np.testing.assert_array_equal(new_test, test)
    assert not np.allclose(new_every_case, every_case)  # Shown, those inputs do matter.


class ThreeIdeas(Method):
    """Distils, reconstructs with a layer of its own, reads the hidden text, and contrasts."""

    @nn.compact
    def unmasked_loss(self, masked, unmasked):
        rebuilt = nn.Dense(unmasked.features.shape[-1], name="decoder")(masked.features)
        masked.context.compare(self, (masked.logits, unmasked.logits))
        words = 0.0
        if "text" in unmasked.context.inputs:
            words = unmasked.context.inputs["text"]["length"] * unmasked.context.has("text")
        return three_ideas(rebuilt, unmasked.features, masked.logits, unmasked.logits, words)

    def batch_loss(self, rows, real):
        scores = rows[0] @ rows[1].T
        return (jax.nn.logsumexp(scores, 1, where=real) - jnp.diag(scores)).mean(where=real)


def three_ideas(rebuilt, target, student, teacher, words):
    errors = jnp.square(rebuilt - target).mean(1) + jnp.square(student - teacher).mean(1)
    return errors + 0.1 * words * student[:, 0]


class Colours(Resources):
    """Gives a text and a frame of features, for a language model."""

    def dataset(self, settings, preprocessor):
        rng = np.random.default_rng(0)
        examples = []
        for number in range(12):
            text = " ".join(tiny_language.THINGS[: 1 + number % 4])
            example = preprocessor.encode(Row("", {"text": text})).example
            examples.append(example | {"visual": rng.normal(size=(2, 5)).astype(np.float32)})
        names = ("text", "visual")
        split = MemorySplit.of(examples, names, np.arange(12, dtype=np.int32) % 3)
        task = Task("single_label", tuple(tiny_language.COLOURS[:3]), "accuracy")
        features = (FeatureSpec("visual", 2, (0.0,) * 5, (1.0,) * 5),)
        splits = dict.fromkeys(("train", "val", "test"), split)
        return Dataset(task, names, splits, "colours", {}, features=features)


def setup_with(method, backbone, table, folder, changes):
    values = {"backbone.dropout": 0.0, "missing.resample": False, "missing.train.rate": 0.7}
    values |= {"train.max_steps": 1, "train.batch_size": 8, "runtime.token_budget": 200} | changes
    if backbone == "language":
        data = tiny_language.write_csv(folder / "unread.csv", [])
        bert = tiny_language.write_bert(folder / "bert")
        values |= {"data.template": "{text} [MASK]", "query.gate_start": 1.0, "prompt.length": 2}
        setup = mmprompt_jax.Setup(tiny_language.config("table", data, bert, **values), Colours())
    else:
        values |= PAIR if backbone == "towers" else {}
        setup = mmprompt_jax.Setup(tiny.config(table, **values))
    plain = setup.engine
    module = plain.model.module
    module = module.clone(methods=(*module.methods, Child("mine", method)))
    setup.engine = dataclasses.replace(plain, model=dataclasses.replace(plain.model, module=module))
    return setup, plain


LAST_LAYER = {"prompt.first_layer": 1, "prompt.last_layer": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backbone", "changes", "cached"),
    [
        ("vilt", {}, []),
        ("vilt", LAST_LAYER | {"runtime.packing": False}, ["joint/1"]),
        ("vilt", {"prompt.kind": "none"}, ["joint"]),
        ("towers", {"backbone.dropout": 0.1}, []),
        ("towers", {"runtime.packing": False, "prompt.first_layer": 0}, []),
        ("towers", LAST_LAYER, ["image/1", "text/1"]),
        ("towers", {"prompt.kind": "none"}, ["image", "text"]),
        ("language", {}, []),
    ],
)
def test_a_step_has_the_loss_and_gradient_of_two_plain_passes(
    backbone, changes, cached, table, tmp_path, monkeypatch
):
    setup, plain = setup_with(ThreeIdeas(), backbone, table, tmp_path, changes)
    params, frozen = harness.random_parameters(setup.engine, setup.pretrained)
    constants, state, total = step.prepare(
        setup.engine, setup.settings.optimizer, 1, params, setup.frozen, batch_size=8
    )
    constants, split = loop._prepare_training_split(setup, constants, state, loop.Progress())
    engine = constants.engine
    layout = engine.model.layout
    assert [activation.name for activation in getattr(layout, "activations", ())] == cached
    packer = setup.sampler.packer(layout, engine.cost_model, steps=1, limit=1)
    plans = list(setup.sampler.micro_batches(range(1), layout, packer))
    no_metrics = step.StepMetrics(None, None, None, {})
    monkeypatch.setattr(step, "update", lambda state, total, *_: (state, total, no_metrics))
    _, total, _ = step.train_step(constants, state, total, engine.load(split, plans))

    # The reference is a model without the method, run on two fully padded batches.
    examples = setup.dataset.splits["train"]
    positions = setup.sampler.batches(0)[0]
    shape = Shape(0, 8, plain.model.layout.longest(0))
    masked = MicroBatch(shape, positions, setup.sampler.cases(0)[positions], 1 / 8, (0, 0))
    assert len(set(masked.cases)) == 3
    second = MicroBatch(shape, positions, examples.index.cases[positions])
    (_, masked), (_, second) = plain.load(examples, [masked, second])
    plain = dataclasses.replace(plain, padded=True)

    def reference(params):
        merged = merge_params(frozen, params)
        student, teacher = (plain.apply(merged, batch).logits for batch in (masked, second))
        features, target = (
            plain.apply(merged, batch, method="features")[0] for batch in (masked, second)
        )
        decoder = params["mine"]["decoder"]
        rebuilt = features @ decoder["kernel"] + decoder["bias"]
        words = second["inputs"]["text"]["length"].ravel()
        losses = objectives.loss(plain.model.task, student, masked["label"])
        losses += three_ideas(rebuilt, target, student, teacher, words)
        return losses.mean() - jnp.diag(jax.nn.log_softmax(student @ teacher.T)).mean()

    expected = jax.jit(jax.value_and_grad(reference))(mesh.place_state(params, plain.mesh))
    found, expected = (ravel_pytree(tuple(tree))[0] for tree in (total, expected))
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-4)
    harness.assert_close(np.asarray(found[1:]), np.asarray(expected[1:]))


def test_a_loop_of_the_users_gets_the_unmasked_rows_and_must_pass_them_on(table, tmp_path):
    setup, _ = setup_with(SelfDistillation(), "vilt", table, tmp_path, {"prompt.kind": "none"})
    batch = next(setup.batches())
    assert batch["case"].any() and not batch[unmasked.UNMASKED]["case"].any()
    del batch[unmasked.UNMASKED]
    params, frozen = harness.random_parameters(setup.engine, setup.pretrained)
    with pytest.raises(UserError, match="Self-distillation needs the entry 'unmasked rows'"):
        jax.eval_shape(setup.loss, params, frozen, batch)


@pytest.mark.slow
@pytest.mark.parametrize("prompts", ["attention", "none"])
def test_a_plan_counts_the_second_pass_unless_the_encoders_are_cached(prompts, table):
    def training_stage(weight):
        values = tiny.overrides(table, data__name="table", prompt__kind=prompts) | PAIR
        config = mmprompt_jax.load_config(EXAMPLE / "compare.py", values)
        config.distillation.weight = weight
        setup = PlannedSetup(to_settings(config), Resources(), Target.parse("h100"))
        (stage,) = [found for found in stages.Scheduler().stages(setup) if found.work.is_training]
        costs = Arithmetic(setup.target).costs(stage.work)
        return programs.device_seconds(stage.work, costs), stage.core_seconds, stage.work.launches

    seconds, loading, _ = training_stage(0.0)
    new_seconds, new_loading, launches = training_stage(1.0)
    encoders = {pack.encoder for shape in launches for pack in shape.packs}
    if prompts == "none":
        assert not encoders and new_loading == loading
    else:
        assert encoders == {"text", "image", "unmasked text", "unmasked image"}
        assert new_seconds > 1.2 * seconds
