"""Settings that change how a run is carried out, and numbers that change no program."""

import logging

import numpy as np
import pytest
from jax._src import compiler

import mmprompt_jax
from tests import probes, tiny


def test_runs_that_differ_only_in_numbers_share_their_programs(table, tmp_path, monkeypatch):
    mmprompt_jax.train(tiny.config(table, train__epochs=1), tmp_path / "first")
    compiled = []
    probes.after(
        compiler, "compile_or_get_cached", lambda *x, **_: compiled.append(x), monkeypatch.setattr
    )
    changes = {
        "seed": 5,
        "loss__balance": 1.0,
        "optimizer__warmup": 0.3,
        "optimizer__prompts__learning_rate": 0.3,
        "optimizer__head__weight_decay": 0.4,
    }
    mmprompt_jax.train(tiny.config(table, **changes), tmp_path / "second")
    assert compiled == []
    assert len(probes.read(tmp_path / "second", "history")["losses"]) == 12


def test_images_held_on_the_device_give_the_same_run(table, undisturbed, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "mmprompt_jax"):
        config = tiny.config(table, **probes.LONG, runtime__device_data_gb=1.0)
        mmprompt_jax.train(config, tmp_path)
    assert "Keeping the training images" in caplog.text
    assert probes.final_state(tmp_path) == probes.final_state(undisturbed)


def test_padded_rows_give_the_same_losses(table, finished_run, tmp_path):
    mmprompt_jax.train(tiny.config(table, runtime__packing=False, train__test=False), tmp_path)
    found, expected = (probes.read(x, "history")["losses"] for x in (tmp_path, finished_run))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
    assert found[-1] != pytest.approx(found[0], abs=0.01)
