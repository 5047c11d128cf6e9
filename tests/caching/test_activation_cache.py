"""What is cached, under which keys, and that it gives the results of an uncached run."""

import dataclasses
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from PIL import Image

from data_pipelines.batching import shape_selection
from data_pipelines.batching.batches import MicroBatch
from data_pipelines.batching.example_sizes import sizes_of_examples
from data_pipelines.batching.memory import MemorySplit
from data_pipelines.batching.shaping import Shape
from data_pipelines.dataset import IMAGE_TEXT, Dataset
from data_pipelines.errors import UserError
from mmprompt_jax.config import defaults, to_settings
from mmprompt_jax.config.settings import RuntimeSettings
from mmprompt_jax.engine import (
    activation_cache,
    assemble,
    auxiliary,
    cache_rule,
    cache_store,
    frozen_towers,
    inference,
)
from mmprompt_jax.engine.activation_cache import ActivationCache
from mmprompt_jax.engine.engine import Engine
from mmprompt_jax.engine.optimizer import merge_params, split_params
from mmprompt_jax.models.method import Method
from mmprompt_jax.models.network import Child
from mmprompt_jax.models.tokens import Tokens, Tuning
from mmprompt_jax.models.towers import Tower
from mmprompt_jax.pretrained.revisions import Revisions
from mmprompt_jax.runtime import mesh, processes
from mmprompt_jax.training.step import weighted_loss
from tests import forks, harness, tiny
from tests.models.test_towers import PAIR

HEAD = {"prompt.kind": "none", "backbone.dropout": 0.0}
LATE = {"backbone.dropout": 0.0, "prompt.first_layer": 1, "prompt.last_layer": 1}
VILT = {"backbone.name": str(tiny.BACKBONE), "data.image_size": 64}
CLIP = tiny.ROOT / "tests/reference/methods/clip"
gradient = jax.jit(jax.value_and_grad(weighted_loss), static_argnums=3)


class ShiftsText(Method):
    def tune(self, encoder, tokens, context):
        shift = self.get_variable("params", "shift")
        moved = Tuning(before=lambda x: x.replace(states=x.states + shift))
        return {0: moved} if encoder == "text" else {}


class ReadsPixels(Method):
    def fuse(self, tokens, context):
        if "image" not in context.batch:
            return tokens
        level = 1 + context.batch["image"]["patches"].mean((1, 2))[:, None, None] / 100
        return tokens | {"text": tokens["text"].replace(states=tokens["text"].states * level)}


class ReadsTokens(Method):
    sees_encoders = False

    def fuse(self, tokens, context):
        level = 1 + context.batch["text"]["tokens"].sum(1)[:, None, None] / 100
        return tokens | {"image": tokens["image"].replace(states=tokens["image"].states * level)}


class UnfreezesText(Method):
    part: str

    def unfreezes(self, path):
        return "backbone" if path[0] == "text" and self.part in path else None


class TunesLastLayer(Method):
    def tune(self, encoder, tokens, context):
        return {-1: Tuning(after=lambda x: x)}


class TunesLargeBatches(Method):
    def tune(self, encoder, tokens, context):
        return {0: Tuning(tokens=tokens.states[:, :1])} if len(tokens.mask) > 1 else {}


class Consults(Method):
    consults = str(CLIP)


class Colours(Tower):
    """A user's frozen tower, which can be made to depend on more than its input."""

    also_reads: str = ""
    pretrained = True
    width = 8
    scales = np.full(1000, 255.0)  # These are no setting, so only its program shows them.

    @nn.compact
    def __call__(self, modality, context):
        pixels = context.batch[modality]["patches"]
        colour = pixels.reshape(len(pixels), 1, -1, 3).mean(2) / jnp.asarray(self.scales)[7]
        if self.also_reads in context.batch:
            colour += context.batch[self.also_reads][:, None, None]
        return Tokens.of(nn.Dense(self.width, name="dense")(colour))


class OtherColours(Colours):
    scales = np.full(1000, 128.0)


class ScannedColours(Colours):
    spec: Any = None
    layers = property(lambda self: self.spec)

    def __call__(self, modality, context):
        tokens = super().__call__(modality, context)
        before = context.tune(modality, tokens)[1].before or (lambda tokens: tokens)
        return jax.lax.scan(lambda tokens, _: (before(tokens), None), tokens, length=2)[0]


@dataclasses.dataclass(frozen=True)
class Run:
    """A model with random parameters, and a cache for six examples."""

    cache: ActivationCache
    engine: Engine
    params: dict

    @property
    def split(self):
        return self.cache.dataset.splits["train"]

    def attach(self, training=True):
        examples = every_case(self.split)
        return self.cache.attach(self.engine, self.params, self.split, *examples, training=training)

    def cacheable(self, training=True):
        return cache_rule.cacheable_activations(self.engine, self.params, training, True)

    def store_names(self):
        return [self.cache.store_of(self.engine, self.params, x).name for x in self.cacheable()]

    def with_cache(self, **changes):
        return dataclasses.replace(self, cache=dataclasses.replace(self.cache, **changes))

    def with_engine(self, **changes):
        return dataclasses.replace(self, engine=dataclasses.replace(self.engine, **changes))

    def with_module(self, **changes):
        module = self.engine.model.module.clone(**changes)
        return self.with_engine(model=dataclasses.replace(self.engine.model, module=module))

    def with_method(self, method):
        width = next(iter(self.engine.model.module.backbone.encoders.values())).width
        shift = mesh.place_state({"shift": np.linspace(-1, 1, width)}, self.engine.mesh)
        run = self.with_module(methods=(Child("user", method),))
        return dataclasses.replace(run, params=self.params | {"user": shift})

    def with_tower(self, name, tower):
        backbone = self.engine.model.module.backbone
        towers = tuple(Child(name, tower) if x.name == name else x for x in backbone.towers)
        return self.with_module(backbone=backbone.clone(towers=towers))

    def in_folder(self, folder):
        data = dataclasses.replace(self.cache.settings.data, cache_dir=str(folder))
        return self.with_cache(settings=dataclasses.replace(self.cache.settings, data=data))


def build(folder, values):
    values = {**values, "data.cache_dir": str(folder)}
    engine, pretrained = harness.build(values)
    params = merge_params(*harness.random_parameters(engine, pretrained))
    splits = {"train": harness.random_split(pretrained)}
    dataset = Dataset(engine.model.task, IMAGE_TEXT, splits, "rows", {})
    cache = ActivationCache(to_settings(values), pretrained.fingerprint, dataset)
    return Run(cache, engine, mesh.place_state(params, engine.mesh))


def with_colours(run, tower):
    """Returns the run with a user's image tower, which is not packed."""
    rng = np.random.default_rng(0)
    run = run.with_tower("image", tower)
    run = run.with_engine(model=dataclasses.replace(run.engine.model, encoder_costs=()))
    shapes = jax.eval_shape(run.engine.model.initialise, jax.random.key(0))
    new = {"head": shapes["head"], "backbone": {"image": shapes["backbone"]["image"]}}
    params = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), new)
    params["backbone"]["text"] = run.params["backbone"]["text"]
    run = dataclasses.replace(run, params=mesh.place_state(params, run.engine.mesh))
    return run.with_cache(backbone_fingerprint="colours")


def every_case(split):
    natural = split.index.cases[:, None]
    return np.nonzero((natural == 0) | (natural == np.arange(3)))


def padded_step(run, engine, split):
    """Returns the loss and gradients of every example in every case, with a row of padding."""
    positions, cases = every_case(split)
    length = int(engine.model.layout.sizes(split.index.take(positions), cases).lengths.max())
    micro = MicroBatch(Shape(0, len(cases) + 1, length + 2), positions, cases, 0.1, (0, 0))
    ((_, batch),) = engine.load(split, [micro])
    return jax.device_get(gradient(*split_params(engine.model, run.params), batch, engine))


def padded_outputs(run, engine, split):
    positions, cases = every_case(split)
    length = int(engine.model.layout.sizes(split.index.take(positions), cases).lengths.max())
    micro = MicroBatch(Shape(0, len(cases), length), positions, cases, 0.1, (0, 0))
    ((_, batch),) = engine.load(split, [micro])
    return jax.device_get(jax.jit(engine.apply)(run.params, batch))


def packed_step(run, engine, split):
    positions, cases = every_case(split)
    needs = sizes_of_examples(
        engine.model.layout, split.index.take(positions), cases, engine.cost_model
    )
    plans = shape_selection.choose_shapes(needs, needs, 8, 1, engine.cost_model).assign(needs)
    planned = [MicroBatch.of(x, positions, cases, needs, engine.cost_model) for x in plans]
    planned = [dataclasses.replace(x, weight=0.1, dropout_stream=(0, 0)) for x in planned]
    trees = split_params(engine.model, run.params)
    parts = [gradient(*trees, batch, engine) for _, batch in engine.load(split, planned)]
    return jax.tree.map(lambda *x: np.sum(x, 0), *parts)


def assert_agrees(run, attached):
    harness.assert_close(packed_step(run, *attached), padded_step(run, run.engine, run.split))


def names(activations):
    return [activation.name for activation in activations]


@pytest.fixture
def computed(monkeypatch):
    """The name of the activation for each entry that is computed."""
    computed_names = []
    run_backbone = ActivationCache._run_backbone

    def counting(self, engine, params, activation, *examples):
        for entry in run_backbone(self, engine, params, activation, *examples):
            computed_names.append(activation.name)
            yield entry

    monkeypatch.setattr(ActivationCache, "_run_backbone", counting)
    return computed_names


@pytest.fixture(scope="module")
def towers(tmp_path_factory):
    return build(tmp_path_factory.mktemp("towers"), PAIR | HEAD)


@pytest.mark.parametrize(
    ("values", "method", "expected", "unread"),
    [
        (VILT | LATE, None, ["joint/1"], 3),
        (VILT | HEAD, None, ["joint"], 3),
        (PAIR | LATE, None, ["image/1", "text/1"], 2),
        (PAIR | HEAD, ShiftsText(), ["image"], 2),
        (PAIR | HEAD, ReadsPixels(), ["image", "text"], 1),
    ],
)
def test_cached_values_give_the_uncached_loss_and_gradients(
    tmp_path, values, method, expected, unread
):
    run = build(tmp_path, values)
    run = run.with_method(method) if method else run
    attached = run.attach()
    layout = attached[0].model.layout
    assert (names(layout.activations), layout.unread) == (expected, unread)
    assert_agrees(run, attached)


def test_a_text_whose_encoder_is_skipped_does_not_limit_a_micro_batch(towers):
    run = towers.with_method(ReadsTokens()).with_engine(tokens=16)
    positions, cases = every_case(run.split)
    arguments = run.engine, run.params, run.split, cases
    cached = inference.plan_inference(*arguments, positions=positions, cache=run.cache)
    assert len(cached.micro_batches) == 1
    harness.assert_close(cached.run(run.params), padded_outputs(run, run.engine, run.split).logits)


def test_leaving_out_the_frozen_towers_changes_no_starting_value(towers):
    model = towers.engine.model
    every_param = jax.eval_shape(model.initialise, jax.random.key(3))
    fewer = jax.eval_shape(frozen_towers.left_out(model).initialise, jax.random.key(3))
    assert "backbone" in every_param and "backbone" not in fewer
    weights = {"backbone": towers.params["backbone"]}
    found = assemble.initial_params(frozen_towers.left_out(model), weights, seed=3)
    harness.assert_close(found, assemble.initial_params(model, weights, seed=3), 0)


# For each of our methods, the settings that turn it on as late as it can act, and what is cached.
# test_runs.py has the kernel experts, and the `query` methods on a language model.
OUR_METHODS = {
    "prompt attention": (VILT | LATE | {"prompt.kind": "attention"}, ["joint/1"]),
    "prompt by modality": (VILT | LATE | {"prompt.sharing": "modality"}, ["joint/1"]),
    "prompt pool": (VILT | LATE | {"prompt.sharing": "pool"}, ["joint/1"]),
    "prompt from the first layer": (VILT | {"backbone.dropout": 0.0}, []),
    "head enlarged": (VILT | HEAD | {"head.enlarged": True}, ["joint"]),
    "head experts": (PAIR | HEAD | {"head.experts": True}, ["image", "text"]),
    "generation": (PAIR | HEAD | {"generation.enabled": True}, ["image", "text"]),
    "dpl": (PAIR | HEAD | {"dpl.enabled": True}, ["image/1", "text"]),
    "lora": (PAIR | HEAD | {"lora.rank": 2}, []),
    "dcp": (PAIR | HEAD | {"dcp.enabled": True}, []),
    "mora": (PAIR | HEAD | {"mora.enabled": True}, []),
    "aoept": (VILT | HEAD | {"aoept.enabled": True, "aoept.layers": 1}, []),
    "ragpt": (VILT | HEAD | {"ragpt.enabled": True, "ragpt.retriever": str(CLIP)}, []),
}


def test_the_table_has_each_of_our_methods():
    assert {name.split()[0] for name in OUR_METHODS} | {"query"} == set(defaults.METHODS)


@pytest.mark.parametrize("method", OUR_METHODS)
def test_each_of_our_methods_gets_its_uncached_outputs(tmp_path, method):
    values, expected = OUR_METHODS[method]
    run = build(tmp_path, values)
    if method == "aoept":
        bank = np.zeros((1, 1, run.engine.model.module.backbone.width), np.float32)
        run.params["aoept"]["memory"] = {"text": bank, "image": bank}
    assert names(run.cacheable()) == expected
    if not expected:
        return
    found = padded_outputs(run, *run.attach())
    harness.assert_close(found, padded_outputs(run, run.engine, run.split))


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (UnfreezesText("layer_1"), ["image", "text/1"]),
        (UnfreezesText("layer_0"), ["image"]),
        (UnfreezesText("embeddings"), ["image"]),
        (TunesLastLayer(), ["image/1", "text/1"]),
    ],
)
def test_the_cache_ends_where_a_users_method_first_adapts(towers, method, expected):
    assert names(towers.with_method(method).cacheable()) == expected


def test_bfloat16_layers_come_back_from_mapped_files(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_store, "MIN_MAPPED_BYTES", 1)
    run = build(tmp_path, VILT | LATE).with_engine(dtype=jnp.bfloat16)
    uncached = inference.infer(run.engine, run.params, run.split, run.split.index.cases)
    harness.assert_close(logits(run), uncached, tolerance=0.02)
    assert list(tmp_path.glob("outputs/layers-*/*.safetensors"))


def test_a_fuse_hook_comes_before_vilts_encoder(tmp_path):
    assert build(tmp_path, VILT | HEAD).with_method(ReadsPixels()).cacheable() == []


def test_a_method_that_misleads_the_rule_is_refused(towers):
    run = towers.with_method(TunesLargeBatches())
    with pytest.raises(UserError, match=r"only in some batches.*runtime\.cache_outputs=false"):
        padded_step(run, *run.attach())


def test_a_users_tower_is_cached_if_it_reads_only_its_input(towers):
    run = with_colours(towers, Colours())
    attached = run.attach()
    assert names(attached[0].model.layout.activations) == ["image", "text"]
    assert_agrees(run, attached)
    assert run.with_tower("image", OtherColours()).store_names()[0] != run.store_names()[0]
    assert names(run.with_tower("image", Colours("case")).cacheable(training=False)) == ["text"]
    reads_weight = run.with_tower("image", Colours("weight"))  # Only training batches have one.
    assert names(reads_weight.cacheable(training=True)) == ["text"]
    assert names(reads_weight.cacheable(training=False)) == ["image", "text"]


def test_a_users_tower_with_its_layers_in_a_scan_is_not_cut_between_them(towers):
    spec = towers.engine.model.module.backbone.encoders["image"]
    run = with_colours(towers, ScannedColours(spec=spec)).with_method(TunesLastLayer())
    assert names(run.cacheable()) == ["text/1"]


def test_dropout_is_never_cached_but_scoring_still_is(towers):
    run = towers.with_engine(model=dataclasses.replace(towers.engine.model, dropout=0.1))
    assert run.attach()[0] is run.engine
    assert names(run.cacheable(training=False)) == ["image", "text"]


def test_an_encoder_is_known_by_what_decides_its_output_and_no_more(towers, tmp_path, monkeypatch):
    image, text = towers.store_names()
    other_text = {"backbone.text": PAIR["backbone.text"].replace("/bert", "/roberta")}
    other = build(tmp_path, PAIR | HEAD | other_text).store_names()
    assert other[0] == image and other[1] != text
    assert towers.with_method(ReadsPixels()).store_names() == [image, text]
    assert not {image, text} & set(towers.with_engine(dtype=jnp.bfloat16).store_names())
    assert not {image, text} & set(towers.with_engine(attention="cudnn").store_names())

    params = jax.tree.map(lambda x: x, towers.params)
    params["backbone"]["image"]["embeddings"]["class_token"] += 1e-6
    nudged = dataclasses.replace(towers, params=params).with_cache(backbone_fingerprint="other")
    changed = nudged.store_names()
    assert changed[0] != image and changed[1] == text

    text_tower = towers.engine.model.module.backbone.by_input["text"]
    pooled = towers.with_tower("text", text_tower.clone(pooling="max")).store_names()
    assert pooled[0] == image and pooled[1] != text

    monkeypatch.setattr(activation_cache, "CODE_VERSION", b"the next release")
    assert not {image, text} & set(towers.store_names())


def test_another_dataset_computes_only_its_new_content(towers, tmp_path, computed):
    (run := towers.in_folder(tmp_path)).attach()
    assert computed == ["image"] * 4 + ["text"] * 4
    old = run.split.examples
    rows = [old[0] | {"image": old[3]["image"]}, old[1], {"image": 255 - old[1]["image"]}, old[2]]
    splits = {"train": MemorySplit.of(rows, IMAGE_TEXT, np.array([0, 1, 2, 0]))}
    dataset = dataclasses.replace(run.cache.dataset, splits=splits, fingerprint="others")
    other = run.with_cache(dataset=dataset)
    assert_agrees(other, other.attach())
    assert computed[8:] == ["image"]


def test_an_interrupted_pass_resumes_and_damage_is_mended(towers, tmp_path, computed, monkeypatch):
    run = towers.in_folder(tmp_path)
    run_backbone = ActivationCache._run_backbone

    def interrupted(*arguments):
        yield from (entry for _, entry in zip(range(3), run_backbone(*arguments), strict=False))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ActivationCache, "_run_backbone", interrupted)
        run.attach()
    run.attach()
    assert computed == ["image"] * 4 + ["text"] * 4
    # The images' entries are in a file of three and a file of one.
    image_files = (tmp_path / "outputs" / run.store_names()[0]).glob("*.safetensors")
    path = min(image_files, key=lambda file: file.stat().st_size)
    data = bytearray(path.read_bytes())
    data[-20] ^= 64
    path.write_bytes(data)
    assert_agrees(run, run.attach())
    assert computed[8:] == ["image"]


def test_a_cache_that_cannot_be_written_costs_only_time(towers, tmp_path):
    (tmp_path / "outputs").write_text("A file is in the folder's way.")
    assert_agrees(towers, towers.in_folder(tmp_path).attach())
    layers = build(tmp_path, PAIR | LATE)
    assert layers.attach()[0] is layers.engine


def test_layers_over_the_budget_run_every_time(tmp_path, computed):
    run = build(tmp_path, PAIR | LATE | {"runtime.layer_cache_gb": 1e-7})
    assert run.attach()[0] is run.engine and not computed


def consulting(run):
    layout = auxiliary.wrap_layout(run.engine.model.layout, [("user", Consults())], Revisions())
    return run.with_engine(model=dataclasses.replace(run.engine.model, layout=layout))


def consulted(network, batch, mode):
    return (batch["consulted"],)


def embeddings(run):
    positions, cases = every_case(run.split)
    arguments = run.engine, run.params, run.split, cases
    return inference.infer(*arguments, positions=positions, output_fn=consulted, cache=run.cache)


def test_an_auxiliary_encoder_runs_once_on_this_thread_in_the_engines_precision(
    towers, tmp_path, monkeypatch
):
    run = consulting(towers.in_folder(tmp_path))
    run_in_engine = auxiliary._run_in_engine
    calls = []

    def recording(*arguments):
        calls.append((threading.current_thread(), run_in_engine.lower(*arguments).as_text()))
        return run_in_engine(*arguments)

    monkeypatch.setattr(auxiliary, "_run_in_engine", recording)
    exact = embeddings(run)
    assert [thread for thread, _ in calls] == [threading.current_thread()] * 2
    assert all("HIGHEST" in program and "bf16" not in program for _, program in calls)
    harness.assert_close(embeddings(run), exact, tolerance=0)
    assert len(calls) == 2

    # Each row has the embedding of its own image, as the tower gives it alone, unless it is hidden.
    encoder = run.engine.model.layout.encoder
    rule = encoder.towers["image"].takes
    alone = jax.jit(auxiliary.run_tower, static_argnums=(0, 1))
    for row, example in enumerate(run.split.read(zip(*every_case(run.split), strict=True))):
        if "image" not in example:
            assert not exact["image"][row].any()
            continue
        pixels = rule.resize(Image.fromarray(example["image"]))
        arrays = encoder.inputs["image"].collate([pixels], 0)
        expected = alone(encoder.towers["image"].tower, "image", encoder.weights["image"], arrays)
        harness.assert_close(exact["image"][row], np.asarray(expected[0]))

    rounded = embeddings(run.with_engine(dtype=jnp.bfloat16))
    assert len(calls) == 4 and all("bf16" in program for _, program in calls[2:])
    harness.assert_close(rounded, exact, tolerance=0.05)


@pytest.mark.long
def test_two_hosts_need_not_share_a_cache(towers, tmp_path):
    """The first has every output, and the second none, nor space for any."""
    run = towers.in_folder(tmp_path / "0")
    expected_logits = logits(run)
    expected_embeddings = embeddings(consulting(run))["image"]
    (tmp_path / "1").touch()
    each = [(tmp_path / name,) for name in "01"]
    for host in forks.hosts(tmp_path / "log", score_on_host, each, devices=1):
        notes = dict(host.ends_with(0).notes)
        harness.assert_close(np.array(notes["logits"]), expected_logits)
        harness.assert_close(np.array(notes["embeddings"]), expected_embeddings)


def logits(run):
    return inference.infer(
        run.engine, run.params, run.split, run.split.index.cases, cache=run.cache
    )


def score_on_host(folder):
    processes.start(RuntimeSettings())
    run = build(folder, PAIR | HEAD).with_engine(mesh=mesh.make_mesh(fsdp=2))
    params = mesh.place_state(jax.device_get(run.params), run.engine.mesh)
    run = dataclasses.replace(run, params=params)
    forks.note("logits", logits(run).tolist())
    forks.note("embeddings", embeddings(consulting(run))["image"].tolist())
