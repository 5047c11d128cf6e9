"""DPL against its authors' code (see tests/reference/README.md), and what that does not cover."""

import json
import types

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import mmprompt_jax
from data_pipelines.dataset import IMAGE_TEXT, Task
from mmprompt_jax import UserError
from mmprompt_jax.cli import main
from mmprompt_jax.config import Settings, sections, to_settings
from mmprompt_jax.engine.optimizer import split_params
from mmprompt_jax.experiments import grid
from mmprompt_jax.methods import dpl
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.tasks import objectives
from tests import harness, tiny
from tests.methods.test_published import PAIR, config_of

REFERENCE = tiny.ROOT / "tests/reference/methods"
STORED = load_file(REFERENCE / "dpl.safetensors")
MODELS = json.loads((REFERENCE / "dpl.json").read_text())
TABLES = [(name, kind) for name in IMAGE_TEXT for kind in ("complete", "alone")]
TRAINED_CASES = {
    "both": ("complete", "missing_text", "missing_image"),
    "text": ("complete", "missing_text"),
    "image": ("complete", "missing_image"),
}


def run_head(method, task, missing_type, params, vectors, batch):
    """Returns the head's logits and the loss that it adds, after training on one missing type."""
    manifest = types.SimpleNamespace(
        modalities=IMAGE_TEXT, trained_cases=TRAINED_CASES[missing_type]
    )
    flags = method.prepare({}, types.SimpleNamespace(manifest=manifest))
    problem = Problem(task, IMAGE_TEXT, {})
    widths = {name: vectors[name].shape[1] for name in IMAGE_TEXT}
    context = Context(problem, batch, feature_widths=widths)
    method.apply({"params": flags}, {}, context, method="fuse")
    features = jax.numpy.concatenate([vectors[name] for name in IMAGE_TEXT], axis=1)
    logits = method.head(None, problem, Settings()).apply({"params": params}, features, context)
    return logits, context.losses.get("head")


def tables_of(model, prefix):
    return {f"{name}_{kind}": STORED[f"{model}/{prefix}/{name}/{kind}"].T for name, kind in TABLES}


@pytest.mark.parametrize("model", MODELS)
def test_the_logits_losses_and_gradients_are_the_authors(model):
    settings = MODELS[model]
    values = {key: settings[key] for key in ("contrast_weight", "temperature", "base_temperature")}
    for number, case in enumerate(("complete", "missing_first", "missing_second")):
        values |= {f"{key}_{case}": settings[key][number] for key in ("scale", "margin")}
    kind = "multi_label" if settings["multi_label"] else "single_label"
    task = Task(kind, ("",) * settings["classes"], "accuracy")
    labels = STORED[f"{model}/in/labels"].astype(bool if settings["multi_label"] else np.int32)
    batch = {"case": STORED[f"{model}/in/case"]}
    head = dpl.Dpl(**values), task, settings["missing_type"]

    def losses(params, vectors):
        logits, contrast = run_head(*head, params, vectors, batch | {"label": labels})
        class_loss = objectives.loss(task, logits, labels).mean()
        outputs = {
            "score_logits": run_head(*head, params, vectors, batch)[0],
            "train_logits": logits,
            "class_loss": class_loss,
            "contrast_loss": contrast / settings["contrast_weight"],
            "loss": class_loss + contrast,
        }
        return (outputs["loss"], contrast), outputs

    vectors = {name: STORED[f"{model}/in/{name}"] for name in IMAGE_TEXT}
    differentiate = jax.jit(jax.jacrev(losses, argnums=(0, 1), has_aux=True))
    (grads, contrast_grads), outputs = jax.device_get(
        differentiate(tables_of(model, "param"), vectors)
    )
    harness.assert_close(outputs, {name: STORED[f"{model}/out/{name}"] for name in outputs})
    input_grads = {name: STORED[f"{model}/grad/in/{name}"] for name in IMAGE_TEXT}
    harness.assert_close(grads, (tables_of(model, "grad"), input_grads))
    harness.assert_close(contrast_grads[0], tables_of(model, "contrast_grad"))


def test_unequal_towers_an_unseen_case_and_a_cosine_of_one():
    params = {
        "text_complete": np.array([[2.0, 0], [0, 3]]),
        "text_alone": np.array([[0.0, 1], [1, 0]]),
        "image_complete": np.eye(2, 3),
        "image_alone": np.array([[0.0, 0, 5], [0, -1, 0]]),
    }
    vectors = {"text": np.array([[4.0, 0], [0, 0]]), "image": np.array([[0.0, 0, 0], [0, 0, 7]])}
    method = dpl.Dpl(scale_missing_first=3.0, scale_missing_second=2.0, scale_scores=True)
    head = method, Task("single_label", ("a", "b"), "accuracy"), "text"
    batch = {"case": np.array([2, 1])}

    def loss(params, vectors):
        logits, contrast = run_head(*head, params, vectors, batch | {"label": np.array([0, 0])})
        return logits.sum() + contrast, run_head(*head, params, vectors, batch)[0]

    grads, scores = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, vectors)
    # Training never had a text alone, so the first row meets the complete examples' prototypes.
    np.testing.assert_allclose(scores, [[2, 0], [3, 0]], atol=1e-6)
    assert all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(grads))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "DPL needs exactly two inputs"),
        (PAIR | {"data.inputs": "text=text,again=text:text,image=image"}, "exactly two inputs"),
        (PAIR | {"head.experts": True}, "DPL and Experts are two different heads"),
    ],
)
def test_what_does_not_suit_is_refused(changes, message, table):
    with pytest.raises(UserError, match=message):
        mmprompt_jax.Setup(config_of(table, "dpl", **changes))


@pytest.mark.parametrize(
    ("kind", "message"), [("regression", "regression"), ("multi_label", "dpl.scale_scores=true")]
)
def test_a_regression_is_refused_and_so_are_priors_on_cosines(kind, message):
    problem = Problem(Task(kind, ("value",), "loss"), IMAGE_TEXT, {})
    with pytest.raises(UserError, match=message):
        dpl.Dpl().head(None, problem, to_settings({"calibration.priors": True}))


def test_class_weights_on_cosines_are_refused():
    problem = Problem(Task("single_label", ("a", "b"), "accuracy"), IMAGE_TEXT, {})
    with pytest.raises(UserError, match=r"loss\.balance=0"):
        dpl.Dpl().head(None, problem, to_settings({"loss.balance": 1.0}))


def test_its_config_has_dcp_and_each_datasets_margins():
    for dataset, margin in ("mmimdb", 0.15), ("food101", 0.15), ("hateful_memes", 0.25):
        for cell in grid.expand("methods/dpl", {"data.name": dataset}).cells:
            assert sections.titles(cell.settings) == ["DCP", "DPL"]
            assert cell.settings.dpl.margin_missing_first == margin


def test_without_prompts_it_trains_what_the_authors_code_does():
    values = {"backbone.name": str(REFERENCE / "clip"), "prompt.kind": "none", "dpl.enabled": True}
    model = harness.build(values)[0].model
    trained, _ = split_params(model, jax.eval_shape(model.initialise, jax.random.key(0)))
    shapes = jax.tree.map(lambda array: array.shape, trained)
    assert shapes["head"] == {f"{name}_{kind}": (3, 14) for name, kind in TABLES}
    assert shapes["backbone"] == {
        "text": {"encoder": {"final_norm": {"scale": (16,), "bias": (16,)}}},
        "image": {
            "encoder": {"final_norm": {"scale": (24,), "bias": (24,)}},
            "projection": {"kernel": (24, 14)},
        },
    }


@pytest.mark.slow
@pytest.mark.parametrize("prompts", [{"prompt.kind": "attention"}, {"dcp.enabled": True}])
def test_with_prompts_it_learns_and_its_export_keeps_the_unseen_case(prompts, table, tmp_path):
    changes = {"missing.train.type": "text", "missing.val.type": "text", "dcp.length": 1}
    changes |= {"train.max_steps": 0, "train.epochs": 10, "train.validations_per_epoch": 1}
    changes["optimizer.head.learning_rate"] = 0.1  # There are only 60 steps.
    run = tmp_path / "run"
    results = mmprompt_jax.train(config_of(table, "dpl", **PAIR, **prompts, **changes), run)
    assert results["val"]["all"] > 0.9
    model = mmprompt_jax.load(run)
    assert model.run.params["dpl"][dpl.SEEN_ALONE].tolist() == [0, 1]

    assert main.run(["export", f"--workdir={run}", f"--output={tmp_path}/export"]) == 0
    rows = {"texts": ["dawn a", None], "images": [None, table / "images/test0.png"]}
    exported = mmprompt_jax.load(tmp_path / "export").predict(**rows)
    expected = model.predict(**rows)
    np.testing.assert_allclose(exported.probabilities, expected.probabilities, atol=1e-5)
