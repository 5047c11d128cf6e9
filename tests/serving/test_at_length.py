"""Checks that take minutes: pytest -m slow tests/serving. See `using.slim_command`."""

import base64
import csv
import json
import pathlib
import shutil
import subprocess
from concurrent import futures

import numpy as np
import pandas as pd
import psutil
import pytest

import mmprompt_jax
from mmprompt_jax.cli import main
from mmprompt_jax.prediction import description, prediction_table
from tests import test_any_inputs, tiny, tiny_language
from tests.data_pipelines.samples import write_csv
from tests.methods.test_published import CLIP, PAIR, config_of
from tests.serving import using
from tests.test_any_inputs import listings  # noqa: F401

pytestmark = pytest.mark.slow


def of_table(*methods, **changes):
    return lambda table, *_: config_of(table, *methods, **changes)


def own_method(table, _, folder):
    mine = shutil.copytree(tiny.ROOT / "examples/new_method", folder / "mine")
    values = tiny.overrides(table, prompt__kind="none", train__max_steps=3) | PAIR
    return mmprompt_jax.load_config(str(mine / "config.py"), values | {"data.name": "table"})


def six_inputs(_, clips, __):
    changes = {"lora.rank": 1, "calibration.temperatures": True, "train.epochs": 1}
    return test_any_inputs.config(clips, **changes)


def six_inputs_with_lora(_, clips, __):
    changes = {"lora.rank": 1, "prompt.kind": "none", "train.epochs": 1}
    return test_any_inputs.config(clips, **changes)


def language_with_towers(_, clips, folder):
    changes = {"data.inputs": "sight=video:clip,sound=audio:clip", "data.template": "what is it"}
    changes |= {"backbone.name": str(tiny_language.write_bert(folder / "model"))}
    changes |= {"data.bad_rows": "skip", "query.gate_start": 1.0, "query.adapter_factor": 0}
    values = test_any_inputs.overrides(clips, train__epochs=1, **changes)
    return mmprompt_jax.load_config("qap/table", values)


def language(write, template, choices=0):
    def config(_, __, folder):
        rng, words = np.random.default_rng(0), tiny_language.THINGS
        for split in "train", "val", "test":
            rows = [
                {"id": f"{split}{n}", "text": " ".join(rng.choice(words, n % 4 + 1))}
                | {f"a{k}": rng.choice(words) for k in range(choices)}
                | {"label": n % choices if choices else f"{rng.normal(50, 9):.2f}"}
                for n in range(24)
            ]
            write_csv(folder / f"data/{split}.csv", rows)
        ids = [f"{split}{n}" for split in ("train", "val", "test") for n in range(24)]
        np.savez(folder / "data/audio.npz", **{x: rng.normal(0, 1, (3, 4)) for x in ids})
        changes = {"data.template": template, "data.max_text_length": 12, "train.max_steps": 3}
        changes |= {"lora.rank": 1, "query.gate_start": 1.0, "query.adapter_factor": 0}
        return tiny_language.config("table", folder / "data", write(folder / "model"), **changes)

    return config


def as_request(table):
    rows = list(csv.DictReader(table.read_text().splitlines()))
    for row in rows:
        for key in filter(row.get, ("image", "photo", "clip")):
            row[key] = base64.b64encode((table.parent / row[key]).read_bytes()).decode()
        if "taste" in row:
            row["taste"] = json.loads(row["taste"])
        if (features := table.with_name("audio.npz")).exists():
            row["audio"] = np.load(features)[row["id"]].tolist()
    return rows


FAMILIES = {
    "vilt_lora": of_table(**{"lora.rank": 2, "prompt.kind": "input", "loss.balance": 0.5}),
    "vilt_ragpt_aoept": of_table("aoept", "ragpt", **{"ragpt.layer": 0, "aoept.centres": 4}),
    "clip_mora_dcp_lora": of_table(
        "mora",
        "dcp",
        **{
            "backbone.name": CLIP,
            "data.image_size": 0,
            "data.max_unknown_share": 1.0,
            "lora.rank": 1,
            "dcp.length": 1,
        },
    ),
    "towers_own_method": own_method,
    "six_inputs": six_inputs,
    "six_inputs_with_lora": six_inputs_with_lora,
    "language_with_towers": language_with_towers,
    "bert_regression": language(tiny_language.write_bert, "{text}"),
    "deberta_choices": language(tiny_language.write_deberta, "{text} {choice} [MASK]", 3),
}
# The towers that explaining runs only once. In the other families, methods rule that out.
REUSED = {
    "six_inputs_with_lora": ("photo", "words", "sight", "sound"),
    "language_with_towers": ("sight", "sound"),
}


def effects_of(model, rows, output):
    prediction_table.predict_table(model, rows, str(output), explain=True)
    return pd.read_csv(output).filter(like="effect_").to_numpy()


@pytest.mark.parametrize(("format", "tolerance"), [("jax", 1e-5), ("onnx", 1e-4)])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_export_gives_its_runs_predictions(
    family,
    format,
    tolerance,
    table,
    listings,  # noqa: F811
    tmp_path,
    monkeypatch,
):
    if family in REUSED:
        monkeypatch.setattr(description, "MAX_LENGTHS", 2)  # Fewer programs to write and compile.
    config = FAMILIES[family](table, listings, tmp_path)
    run, export, rows = tmp_path / "run", tmp_path / "export", f"{config.data.path}/test.csv"
    mmprompt_jax.train(config, run)
    flags = f"--workdir={run}", "--trust-code"
    assert main.run(["predict", *flags, f"--input={rows}", f"--output={tmp_path}/run.csv"]) == 0
    export_flags = f"--output={export}", f"--format={format}", "--keep-rows"
    assert main.run(["export", *flags, *export_flags]) == 0
    from_run = mmprompt_jax.load(run, trust_code=True)
    effects = [effects_of(from_run, rows, tmp_path / "effects.csv")]
    assert getattr(from_run.tower_reuse, "inputs", None) == REUSED.get(family)
    from_run.tower_reuse = from_run.towers = None
    plain_effects = effects_of(from_run, rows, tmp_path / "effects.csv")
    for name in "run", "mine", "model":
        shutil.rmtree(tmp_path / name, ignore_errors=True)

    found = np.array(using.slim_predictions(export, rows, tmp_path / "export.csv"))
    expected = np.array(list(csv.reader((tmp_path / "run.csv").read_text().splitlines())))
    first, scale = (2, 9) if "regression" in family else (3, 1)
    assert found[:, :first].tolist() == expected[:, :first].tolist()
    is_answered = expected[:, 1] != "skipped"
    found, expected = (
        x[is_answered][1:, first:-1].astype(float) / scale for x in (found, expected)
    )
    print(f"\n{family}: {np.abs(found - expected).max():.1e}")
    assert np.abs(found - expected).max() <= tolerance < expected.std(0).max()
    assert ("holds training data" in (export / "README.md").read_text()) == ("ragpt" in family)
    assert not any(str(tmp_path.parent).encode() in x.read_bytes() for x in export.iterdir())

    model = mmprompt_jax.load(export)
    effects.append(effects_of(model, rows, tmp_path / "effects.csv"))
    assert np.nanmax(np.abs(plain_effects)) > 1e-3
    np.testing.assert_allclose(effects, [plain_effects] * 2, atol=tolerance * scale)
    model.warm_up = lambda: None  # Compiling every shape would take minutes more.
    with using.serving(model) as port:
        request = as_request(pathlib.Path(rows))
        if family == "language_with_towers":
            request = [{"clip": row["clip"]} for row in request]
        _, reply = using.ask(port, body={"rows": request})
    answers = [answer for answer in reply["predictions"] if answer["case"] != "skipped"]
    served = [[*answer["probabilities"].values()] or [answer["prediction"]] for answer in answers]
    np.testing.assert_allclose(np.array(served) / scale, expected, atol=tolerance)
    if format == "onnx":
        any_length = json.loads((export / "export.json").read_text())["onnx"]["any_length"]
        assert any_length == (family != "deberta_choices")  # Its relative positions need a length.
        return

    foreign = using.replace_programs(shutil.copytree(export, tmp_path / "foreign"), b"unreadable")
    if family == "towers_own_method":
        with pytest.raises(mmprompt_jax.UserError, match="your own method or tower"):
            mmprompt_jax.load(foreign)
        return
    flags = f"--workdir={foreign}", f"--input={rows}", f"--output={tmp_path}/rebuilt.csv"
    assert main.run(["predict", *flags]) == 0
    rebuilt = np.array(list(csv.reader((tmp_path / "rebuilt.csv").read_text().splitlines())))
    rebuilt = rebuilt[is_answered][1:, first:-1].astype(float) / scale
    np.testing.assert_allclose(rebuilt, expected, atol=1e-5)
    if family in REUSED:
        rebuilt_effects = effects_of(mmprompt_jax.load(foreign), rows, tmp_path / "effects.csv")
        np.testing.assert_allclose(rebuilt_effects, plain_effects, atol=1e-5)


def test_ten_thousand_requests_are_answered_rightly_in_level_memory(exported, table, finished_run):
    known, junk = using.known_rows(table, finished_run), base64.b64encode(b"junk" * 500).decode()
    bad = [
        (b"{", 400),
        (b" " * 200_000, 413),
        (json.dumps({"rows": [{"image": junk}]}), 422),
        (json.dumps({"rows": [{"text": "rain"}, {"image": "/etc/hostname"}]}), 422),
        (json.dumps({"rows": [{"image": known[0][0]["image"][:2000]}]}), 422),
    ]

    def request(number):
        if number % 10 == 0:
            body, status = bad[number // 10 % len(bad)]
            assert using.ask(port, body=body)[0] == status
            return
        rng = np.random.default_rng(number)
        own = [known[n] for n in rng.integers(len(known), size=rng.choice([1, 1, 1, 3]))]
        _, reply = using.ask(port, body={"rows": [row for row, _, _ in own]})
        for answer, (_, *expected) in zip(reply["predictions"], own, strict=True):
            using.assert_right(answer, *expected)

    command = using.slim_command("serve", "--port=0", "--max-body-mb=0.1", export=exported)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=tiny.ROOT) as server:
        try:
            port = int(next(x for x in server.stderr if "Ready" in x).rpartition(":")[2])
            megabytes = []
            with futures.ThreadPoolExecutor(16) as pool:
                for start in range(0, 10_000, 1000):
                    list(pool.map(request, range(start, start + 1000)))
                    megabytes.append(round(psutil.Process(server.pid).memory_info().rss / 1e6, 1))
        finally:
            server.terminate()
        assert server.stderr.read() == ""
    print(f"\nMB after each thousand requests: {megabytes}")
    assert megabytes[-1] - megabytes[2] < 5
