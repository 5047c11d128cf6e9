import json
import shutil

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mmprompt_jax
from mmprompt_jax import UserError
from mmprompt_jax.cli import main
from tests import tiny


def read(workdir, name):
    return json.loads((workdir / name).read_text())


def test_a_run_learns_and_records_its_results(finished_run):
    results, history = read(finished_run, "results.json"), read(finished_run, "history.json")
    assert len(history["losses"]) == 12
    assert np.mean(history["losses"][-3:]) < np.mean(history["losses"][:3])
    assert [v["step"] for v in history["validations"]] == [6, 12]
    # floor(0.7 * 17) = 11 lose a modality, the smaller half of them the image.
    counts = {"all": 17, "complete": 6, "missing_text": 6, "missing_image": 5}
    assert results["counts"]["test"] == counts
    right = sum(results["test"][case] * counts[case] for case in list(counts)[1:])
    assert results["test"]["all"] == pytest.approx(right / 17)
    assert (results["metric"], results["devices"], results["resumed_from_step"]) == (
        "accuracy",
        1,
        0,
    )
    assert results["untrained_cases"] == []
    assert (results["attention"], results["precision"]) == ("plain", "float32")


def test_tensorboard_reads_the_losses(finished_run):
    events = EventAccumulator(str(finished_run / "tensorboard")).Reload()
    found = [(event.step, event.value) for event in events.Scalars("train/loss")]
    assert found == list(enumerate(read(finished_run, "history.json")["losses"], 1))


def test_a_finished_run_is_not_trained_again_wherever_its_files_are(finished_run, table, tmp_path):
    run, data = (
        shutil.copytree(finished_run, tmp_path / "run"),
        shutil.copytree(table, tmp_path / "data"),
    )
    results = mmprompt_jax.train(tiny.config(data, runtime__checkpoint_steps=5), run)
    assert results == read(finished_run, "results.json")

    (data / "train.csv").write_text(
        (data / "train.csv").read_text().replace(",dawn\n", ",rain\n", 1)
    )
    with pytest.raises(UserError, match="The data has changed"):
        mmprompt_jax.train(tiny.config(data), run)


def test_other_settings_in_the_same_workdir_are_refused_with_the_difference(finished_run, table):
    with pytest.raises(UserError, match=r"seed: 0 there, 1 here\n  prompt.length: 2 there, 4 here"):
        mmprompt_jax.train(tiny.config(table, prompt__length=4, seed=1), finished_run)


def test_a_folder_with_other_files_of_our_names_is_left_alone(table, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(UserError, match="is not a run"):
        mmprompt_jax.train(tiny.config(table), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["results.json"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.prompt.last_layer=2", "which run from 0 to 1"),
        ("--config.missing.test.type=imgae", "Did you mean 'image'?"),
        ("--config.train.epoch=1", "Did you mean 'train.epochs'?"),
        ("--config.runtime.fsdp=3", "must divide the number of devices"),
        ("--config.runtime.profile_steps=5:3", "must be FIRST:LAST"),
        ("--config.data.path=/nowhere", "does not exist"),
    ],
)
def test_impossible_settings_fail_before_anything_is_written(
    table, tmp_path, capsys, flag, message
):
    assert main.run(["train", f"--workdir={tmp_path}/run", *tiny.flags(table), flag]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_divergence_stops_the_run_and_spares_the_last_good_checkpoint(table, tmp_path):
    # The first step's rate is 0, and the second overflows.
    rates = {"optimizer__head__learning_rate": 1e38, "optimizer__head__weight_decay": 1e38}
    with pytest.raises(UserError, match="diverged at step 2"):
        mmprompt_jax.train(tiny.config(table, runtime__checkpoint_steps=1, **rates), tmp_path)
    model = mmprompt_jax.load(tmp_path)
    assert model.run.step == 1 and not (tmp_path / "results.json").exists()
    assert np.isfinite(model.predict(texts="rain").probabilities).all()


def test_a_case_that_training_never_saw_is_marked(table, tmp_path, capsys):
    only_text = {
        "missing__resample": False,
        "missing__train__type": "text",
        "missing__train__rate": 0.5,
    }
    assert main.run(["train", f"--workdir={tmp_path}", *tiny.flags(table, **only_text)]) == 0
    assert read(tmp_path, "results.json")["untrained_cases"] == ["missing_image"]
    printed = capsys.readouterr().out
    assert "missing_image*" in printed and "missing_text*" not in printed


def test_a_run_keeps_its_tokenizer_and_its_masks(finished_run, table, tmp_path):
    other = tiny.write_backbone(tmp_path / "other") / "tokenizer.json"
    other.write_text(other.read_text().replace('"rain"', '"snow"'))
    before = (finished_run / "tokenizer.json").read_text()
    with pytest.raises(UserError, match="another tokenizer"):
        mmprompt_jax.train(tiny.config(table, backbone__tokenizer=str(other.parent)), finished_run)
    with pytest.raises(UserError, match=r"missing\.tables"):
        mmprompt_jax.train(tiny.config(table, missing__tables=str(tmp_path)), finished_run)
    assert (finished_run / "tokenizer.json").read_text() == before


@pytest.mark.long
def test_a_second_launch_compiles_nothing(finished_run, table, tmp_path):
    for launch in ("first", "second"):
        jax.clear_caches()  # All that a new process would not have.
        events = []

        def listen(event, events=events, **_):
            events.append(event.rpartition("/")[2])

        jax.monitoring.register_event_listener(listen)
        mmprompt_jax.train(tiny.config(table), tmp_path / launch)
        jax.monitoring.unregister_event_listener(listen)
    assert events.count("cache_hits") == events.count("compile_requests_use_cache") > 0


def test_a_run_of_the_first_release_opens_without_the_later_keys(finished_run, table, tmp_path):
    workdir = shutil.copytree(finished_run, tmp_path / "run")
    manifest, results = read(workdir, "config.json"), read(workdir, "results.json")
    del manifest["config"]["loss"], manifest["config"]["runtime"]["profile_steps"]
    (workdir / "config.json").write_text(json.dumps(manifest))
    (workdir / "results.json").unlink()
    shutil.rmtree(workdir / "logits")
    assert mmprompt_jax.train(tiny.config(table), workdir)["test"] == results["test"]
