"""Opens exports for ONNX Runtime whose graphs are written by hand, so that no model is compiled.

The graph's logits are the sum of a vector for each of the text's tokens.
"""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
import tarfile
import zlib

import hypothesis
import numpy as np
import pytest
import tokenizers
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from scipy import special

import mmprompt_jax
from benchmarks import serving
from mmprompt_jax import UserError
from mmprompt_jax.prediction import from_onnx, onnx_graph
from tests import tiny
from tests.serving import using

VECTORS = np.random.default_rng(0).normal(size=(1000, 3)).astype(np.float32)
VECTORS[0] = 0  # The token that pads.
TOKENS = "inputs/text/tokens"


def stored_vectors(location="model.onnx.data"):
    tensor = TensorProto(name="vectors", data_type=TensorProto.FLOAT, dims=VECTORS.shape)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in ("location", location), ("offset", 0), ("length", VECTORS.nbytes):
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def floats(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)


def graph_bytes(location="model.onnx.data", held_by="graph", tokens=TOKENS, last=None):
    """`held_by` says whether the vectors belong to the graph, to a constant or to a branch."""
    vectors = stored_vectors(location)
    initializers = [numpy_helper.from_array(np.array([1]), "axes")]
    nodes = [helper.make_node("Gather", ["vectors", tokens], ["gathered"])]
    if held_by == "graph":
        initializers.append(vectors)
    elif held_by == "constant":
        nodes.insert(0, helper.make_node("Constant", [], ["vectors"], value=vectors))
    else:
        gather = helper.make_node("Gather", ["vectors", tokens], ["inner"])
        branch = helper.make_graph([gather], "branch", [], [floats("inner")], [vectors])
        nodes = [
            helper.make_node("Size", [tokens], ["size"]),
            helper.make_node("Cast", ["size"], ["any"], to=TensorProto.BOOL),
            helper.make_node("If", ["any"], ["gathered"], then_branch=branch, else_branch=branch),
        ]
    last = last or helper.make_node("Neg", ["logits"], ["features"])
    nodes += [helper.make_node("ReduceSum", ["gathered", "axes"], ["logits"], keepdims=0), last]
    inputs = [helper.make_tensor_value_info(tokens, TensorProto.INT32, ["rows", "length"])]
    outputs = [floats("logits"), floats(last.output[0])]
    graph = helper.make_graph(nodes, "sum", inputs, outputs, initializers)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.contrib", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


def write_graph(export, graph, any_length=True, int8=False, vectors=VECTORS):
    manifest = json.loads((export / "export.json").read_text())
    for name, content in ("model.onnx", graph), ("model.onnx.data", vectors.tobytes()):
        (export / name).write_bytes(content)
        manifest["crc32"][name] = zlib.crc32(content)
    manifest |= {"format_version": 3, "onnx": {"int8": int8, "any_length": any_length}}
    (export / "export.json").write_text(json.dumps(manifest))


@pytest.fixture
def export(tmp_path):
    """An export with the tiny ViLT's description and tokenizer."""
    with tarfile.open(tiny.ROOT / "tests/stored/export.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    write_graph(tmp_path / "export", graph_bytes())
    return tmp_path / "export"


def texts_and_logits(export, count):
    tokenizer = tokenizers.Tokenizer.from_file(str(export / "tokenizer.json"))
    words = sorted(word for word in tokenizer.get_vocab() if word.isalpha())
    rng = np.random.default_rng(1)
    texts = [" ".join(rng.choice(words, rng.integers(1, 14))) for _ in range(count)]
    return texts, np.array([VECTORS[tokenizer.encode(text).ids].sum(0) for text in texts])


@pytest.mark.parametrize("any_length", [True, False])
def test_rows_of_many_lengths_come_back_in_order(export, any_length, monkeypatch):
    write_graph(export, graph_bytes(), any_length)
    shapes = []
    run = onnx_graph.OnnxGraph.run

    def watched_run(graph, batch):
        shapes.append(batch["inputs"]["slots"].shape)
        return run(graph, batch)

    monkeypatch.setattr(onnx_graph.OnnxGraph, "run", watched_run)
    texts, logits = texts_and_logits(export, 150)
    model = mmprompt_jax.load(export)
    found = model.predict(texts=texts).probabilities
    np.testing.assert_allclose(found, special.softmax(logits, -1), atol=1e-5)
    rows, lengths = zip(*shapes, strict=True)
    assert sum(rows) == 150 and 1 < len(rows) < 20
    assert len(set(lengths)) > 1 if any_length else set(lengths) == {23}
    np.testing.assert_allclose(model.embed(texts=texts), -logits, atol=1e-5)
    effects = model.explain(texts=texts[:3]).effects_by_class
    np.testing.assert_allclose(effects.sum(1) + 1 / 3, found[:3], atol=1e-5)


def test_no_row_is_padded_in_int8(export, monkeypatch):
    write_graph(export, graph_bytes(), int8=True)
    batches = []
    run = onnx_graph.OnnxGraph.run

    def watched_run(graph, batch):
        batches.append(batch["inputs"])
        return run(graph, batch)

    monkeypatch.setattr(onnx_graph.OnnxGraph, "run", watched_run)
    texts, logits = texts_and_logits(export, 60)
    found = mmprompt_jax.load(export).predict(texts=texts).probabilities
    np.testing.assert_allclose(found, special.softmax(logits, -1), atol=1e-5)
    assert len(batches) < 20
    assert all(len(set(batch["text"]["length"])) == 1 for batch in batches)


def test_it_is_served(export):
    (text,), (logits,) = texts_and_logits(export, 1)
    with using.serving(mmprompt_jax.load(export)) as port:
        status, reply = using.ask(port, body={"rows": [{"text": text}]})
    assert status == 200
    using.assert_right(reply["predictions"][0], "missing_image", special.softmax(logits))


def test_the_commands_need_none_of_the_large_packages(export, tmp_path):
    texts, logits = texts_and_logits(export, 5)
    (tmp_path / "rows.csv").write_text("\n".join(["text", *texts]))
    absent = [*using.ABSENT.split(), "jax", "scipy", "sklearn", "pandas", "ml_dtypes", "av"]
    absent += ["babel", "onnx"]
    program = f"""
import os, sys
sys.modules.update(dict.fromkeys({absent!r}))
from mmprompt_jax.cli.main import main
import mmprompt_jax.prediction.server
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1" and "onnxruntime" not in sys.modules
main()
"""
    output = tmp_path / "answers.csv"
    flags = f"--workdir={export}", f"--input={tmp_path / 'rows.csv'}", f"--output={output}"
    env = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    command = [sys.executable, "-c", program, "predict", *flags]
    subprocess.run(command, cwd=tiny.ROOT, env=env, check=True)
    found = [row["prediction"] for row in csv.DictReader(output.read_text().splitlines())]
    assert found == [list(tiny.CLASSES)[number] for number in logits.argmax(-1)]


def test_the_benchmark_compares_only_exports_of_one_model(export, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny.ROOT)
    monkeypatch.setattr(serving, "STARTS", 1)
    monkeypatch.setattr(serving, "SETTLE_SECONDS", 0)
    other = shutil.copytree(export, tmp_path / "other")
    exports = [str(export), str(other)]
    args = argparse.Namespace(export=exports, table=None, peer=[], seconds=0.1)
    results = serving.measure(args, tmp_path / "cache")
    assert results["largest_difference"] == dict.fromkeys(exports, 0)
    assert all(results["one_text"][name]["requests"] >= serving.TURNS for name in exports)

    monkeypatch.setattr(serving, "seconds_to_run", lambda command: 0)
    write_graph(other, graph_bytes(), vectors=-VECTORS)
    with pytest.raises(SystemExit, match="other is not the model of"):
        serving.measure(args, tmp_path / "cache")


def test_a_runtime_that_is_not_installed_is_named(export, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UserError, match=r"needs onnxruntime.*pip install -r .*requirements\.txt"):
        mmprompt_jax.load(export)


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_a_damaged_file_is_named(export, name):
    (export / name).write_bytes((export / name).read_bytes()[:-1])
    with pytest.raises(UserError, match=f"{name} is not as it was exported"):
        mmprompt_jax.load(export)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 4}, "has format version 4, and this release reads up to 3. Upgrade"),
        ({"onnx": {}}, "export.json is damaged"),
        ({"description": None}, "export.json is damaged"),
        ({"description": {"class": "os.system"}}, "export.json is damaged"),
        ({"crc32": {}}, "tokenizer.json is not as it was exported"),
    ],
)
def test_a_newer_or_damaged_manifest_is_refused(export, change, message):
    manifest = export / "export.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(UserError, match=message):
        mmprompt_jax.load(export)


def test_a_file_that_was_not_copied_is_named(export):
    (export / "model.onnx.data").unlink()
    with pytest.raises(UserError, match=r"model\.onnx\.data"):
        mmprompt_jax.load(export)


def node(kind, output, **attributes):
    return helper.make_node(kind, ["logits"], [output], **attributes)


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (b"no graph at all", "protobuf"),
        (graph_bytes(tokens="input_ids"), "takes the input 'input_ids'"),
        (graph_bytes(tokens="inputs/text/length"), "rank"),
        (graph_bytes(last=node("Neg", "last_hidden_state")), "no output 'features'"),
        (graph_bytes(last=node("PyOp", "features", domain="ai.onnx.contrib")), "not a registered"),
    ],
    ids=["junk", "input", "shape", "output", "python operator"],
)
def test_a_foreign_graph_is_refused_in_one_message(export, graph, cause, capfd):
    write_graph(export, graph)
    with pytest.raises(UserError, match=rf"(?i)cannot run .*model\.onnx .*{cause}"):
        mmprompt_jax.load(export).predict(texts="a")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("held_by", ["graph", "constant", "branch"])
@pytest.mark.parametrize("location", ["private", "../private", "{folder}/private"])
def test_a_graph_can_read_no_other_file(export, tmp_path, monkeypatch, location, held_by):
    for folder in tmp_path, export:
        (folder / "private").write_bytes(VECTORS.tobytes())
    monkeypatch.chdir(export)
    write_graph(export, graph_bytes(location.format(folder=export), held_by))
    with pytest.raises(UserError, match=r"cannot run .*model\.onnx .*(?i:external|vectors)"):
        mmprompt_jax.load(export)


@hypothesis.given(st.lists(st.integers(1, 700), min_size=1, max_size=60), st.integers(0, 30))
def test_micro_batches_hold_each_row_once_within_the_limits(row_tokens, most_padding):
    row_tokens.sort(reverse=True)
    parts = [row_tokens[part] for part in from_onnx.split_by_tokens(row_tokens, most_padding)]
    assert [tokens for part in parts for tokens in part] == row_tokens
    for part in parts:
        padded = len(part) * part[0]
        assert len(part) == 1 or padded <= from_onnx.BATCH_TOKENS
        assert padded - sum(part) <= most_padding
