import json
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mmprompt_jax import UserError
from mmprompt_jax.config import to_settings
from mmprompt_jax.engine.resources import Resources
from mmprompt_jax.runtime import mesh
from tests import harness
from tests.tiny import BACKBONE, REFERENCE, ROOT

QUERY = "vilt.encoder.layer.1.attention.attention.query.weight"


def open_backbone(name, **values):
    settings = {"backbone.name": str(name), "data.max_text_length": 64, **values}
    return Resources().pretrained(to_settings(settings))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(BACKBONE, tmp_path / "vilt")


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def test_the_original_checkpoint_format_gives_the_same_backbone():
    """The authors' code stretched this file's text positions, so that checks our stretch too."""
    found = open_backbone(REFERENCE / "input.ckpt").weights["backbone"]
    harness.assert_close(found, open_backbone(BACKBONE).weights["backbone"], 1e-5)


def test_pytorch_model_bin_gives_the_same_weights_as_safetensors(tmp_path):
    towers = ROOT / "tests/reference/towers"
    shutil.copy(towers / "bert/config.json", tmp_path)
    shutil.copy(towers / "bert.bin", tmp_path / "pytorch_model.bin")
    image = {"backbone.image": str(towers / "vit")}
    pairs = [
        open_backbone("", **image, **{"backbone.text": str(t)}) for t in (tmp_path, towers / "bert")
    ]
    assert pairs[0].fingerprint == pairs[1].fingerprint


def test_a_cpu_shares_the_weights_memory_but_never_writes_to_it(folder):
    weights = open_backbone(folder).weights
    (folder / "model.safetensors").write_bytes(b"")  # No weight may still be a view of the file.
    kernel = weights["backbone"]["encoder"]["layer_1"]["query"]["kernel"]
    placed = mesh.place_state(kernel, mesh.make_mesh(devices=jax.devices()[:1]))
    assert placed.unsafe_buffer_pointer() == kernel.ctypes.data
    jax.block_until_ready(jax.jit(lambda x: x + 1, donate_argnums=0)(placed))
    harness.assert_close(weights, open_backbone(BACKBONE).weights, 0)


def test_the_fingerprint_follows_values_and_not_names(folder):
    original = open_backbone(BACKBONE).fingerprint
    edit_tensors(folder, lambda t: {name.removeprefix("vilt."): x for name, x in t.items()})
    assert open_backbone(folder).fingerprint == original
    edit_tensors(folder, lambda t: {name: x.astype(ml_dtypes.bfloat16) for name, x in t.items()})
    assert open_backbone(folder).fingerprint != original
    harness.assert_close(open_backbone(folder).weights, open_backbone(BACKBONE).weights, 2**-7)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: {name: x for name, x in t.items() if name != QUERY}, "lacks the tensor"),
        (lambda t: {**t, QUERY: t[QUERY][:5]}, r"has shape \[5, 24\], not \[24, 24\]"),
        (lambda t: {**t, QUERY: t[QUERY] * np.nan}, "not finite"),
    ],
)
def test_a_bad_tensor_is_named(folder, edit, message):
    edit_tensors(folder, edit)
    with pytest.raises(UserError, match=message) as raised:
        _ = open_backbone(folder).weights
    assert QUERY.removeprefix("vilt.") in str(raised.value)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", b"version https://git-lfs", "model.safetensors is damaged"),
        ("model.safetensors", None, "has neither model.safetensors nor pytorch_model.bin"),
        ("config.json", b"{", "is not a JSON object"),
        ("config.json", b'{"model_type": "vilt"}', "does not say what the model's hidden_size is"),
        ("config.json", b'{"model_type": "bert"}', "backbone.text and backbone.image"),
        ("config.json", None, "has no config.json"),
    ],
)
def test_a_bad_folder_is_explained(folder, name, content, message):
    (folder / name).unlink() if content is None else (folder / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        _ = open_backbone(folder).weights


def test_an_unreachable_hub_says_how_to_pass_a_folder():
    with pytest.raises(UserError, match=r"(?s)could not be fetched.*--config.backbone.name=FOLDER"):
        open_backbone("example/model-that-is-not-cached")


def test_a_bare_vocabulary_gives_the_same_tokenizer(folder):
    (folder / "tokenizer.json").unlink()
    expected = load_file(REFERENCE / "expected.safetensors")["token_ids"][0, :10]
    assert open_backbone(folder).tokenizer.encode("A quiet farm hides a loud secret.").ids == list(
        expected
    )


def test_a_tokenizer_with_more_tokens_than_the_backbone_is_refused(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "vocab_size": 30}))
    with pytest.raises(UserError, match="has 47 tokens, but the backbone knows 30"):
        _ = open_backbone(folder).tokenizer
