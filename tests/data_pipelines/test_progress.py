"""Progress bars in a terminal, a notebook and a log, and the notices of other libraries."""

import io
import logging
import os
import subprocess
import sys
import time
import types

import pytest
import tqdm

from data_pipelines import notices, progress


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True

    def lines(self):
        """Returns what a person would see, where a carriage return starts writing over the line."""
        lines = []
        for written in self.getvalue().split("\n"):
            line = ""
            for part in written.split("\r"):
                line = part + line[len(part) :]
            lines.append(line.rstrip())
        return lines


class Notebook(Terminal):
    __module__ = "ipykernel.iostream"

    def isatty(self):
        return False


@pytest.fixture
def clock(monkeypatch):
    """Replaces tqdm's clock, and makes work count as long after a moment of real time."""
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(tqdm.std, "time", lambda: clock.now)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0.01)
    monkeypatch.setattr(progress, "LOG_SECONDS", 0.01)
    return clock


def screen_of(kind, monkeypatch):
    """Replaces a standard stream. pytest would undo that between a fixture and its test."""
    screen = kind()
    monkeypatch.setattr(sys, "stdout" if kind is Notebook else "stderr", screen)
    return screen


def wait_for(text, read):
    deadline = time.monotonic() + 10
    while text not in read():
        assert time.monotonic() < deadline, read()[-300:]
        time.sleep(0.005)


@pytest.mark.parametrize("kind", [Terminal, Notebook])
def test_long_work_shows_the_time_left_and_leaves_nothing_behind(kind, clock, monkeypatch):
    screen = screen_of(kind, monkeypatch)
    with progress.Bar("Training {a}", total=1000, unit="steps", done=100) as bar:
        wait_for("100/1,000 steps, 00:00 so far", screen.getvalue)
        clock.now += 50
        bar.update()
        assert "101/1,000 steps, 00:50 so far" in screen.getvalue()
        clock.now += 250
        bar.set_postfix_str("loss 0.5")
        bar.update(149)
        with bar.get_lock():
            [line] = screen.lines()
        assert line.startswith("Training {a}:  25%|██")
        assert line.endswith("| 250/1,000 steps, 25:00 left, loss 0.5")
    assert screen.lines() == [""]


@pytest.mark.parametrize("kind", [Terminal, Notebook])
def test_short_work_shows_nothing_and_is_not_counted(kind, monkeypatch):
    screen = screen_of(kind, monkeypatch)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 600)
    assert list(progress.Bar("Reading", iter("abc"), total=pytest.fail)) == ["a", "b", "c"]
    assert screen.getvalue() == ""


def test_a_log_gets_lines_and_no_bar(clock, caplog, capsys):
    caplog.set_level(logging.INFO, progress.logger.name)
    with progress.Bar("Encoding", total=lambda: 130) as bar:
        wait_for("Encoding: 0 rows, 00:00 so far", lambda: caplog.text)
        bar.update()
        clock.now += 60
        bar.update(59)
        wait_for("Encoding: 60/130 rows, 01:10 left", lambda: caplog.text)
    assert capsys.readouterr() == ("", "")


def test_in_a_notebook_a_sweep_shares_the_line_with_its_runs(clock, monkeypatch):
    screen = screen_of(Notebook, monkeypatch)
    with progress.Bar("Sweep", total=4, unit="runs") as sweep:
        sweep.update()
        clock.now += 100
        with progress.Bar("Training", total=2, unit="steps", done=1):
            wait_for("Sweep: 1/4 runs, 05:00 left | Training:  50%|", screen.getvalue)
        wait_for("Sweep:  25%|", lambda: screen.lines()[0])
    assert screen.lines() == [""]


def test_messages_go_above_the_bar_and_an_error_erases_it(clock, monkeypatch):
    screen = screen_of(Terminal, monkeypatch)
    with pytest.raises(ZeroDivisionError):
        for number in progress.Bar("Dividing", [0, 1]):
            wait_for("Dividing", screen.getvalue)
            progress.LogHandler().handle(logging.makeLogRecord({"msg": "Hm."}))
            assert "Hm.\n\rDividing:   0%|" in screen.getvalue()
            clock.now += 1 / number
    assert screen.lines() == ["Hm.", ""]


@pytest.mark.parametrize(("is_shown", "variable"), [(False, ""), (True, "1")])
def test_a_bar_can_be_turned_off(is_shown, variable, clock, monkeypatch):
    screen = screen_of(Terminal, monkeypatch)
    monkeypatch.setenv("TQDM_DISABLE", variable)
    for _ in progress.Bar("Training", range(2), is_shown=is_shown):
        time.sleep(0.05)
    assert screen.getvalue() == ""


def test_a_quiet_import_keeps_the_variables_that_the_user_has_set(monkeypatch):
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "0")
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    before = dict(os.environ)
    with notices.quiet_import():
        assert os.environ["TF_CPP_MIN_LOG_LEVEL"] == os.environ["TF_ENABLE_ONEDNN_OPTS"] == "0"
    assert dict(os.environ) == before


def test_the_hub_still_warns_of_trouble(caplog):
    logger = logging.getLogger("huggingface_hub.utils._http")
    logger.addHandler(caplog.handler)
    with notices.quiet_hub():
        logger.warning("Warning: You are sending unauthenticated requests to the HF Hub.")
        logger.warning("Retrying in 1s.")
    logger.removeHandler(caplog.handler)
    assert set(caplog.messages) == {"Retrying in 1s."}


def test_starting_tensorflow_after_jax_prints_only_the_users_own_warning():
    code = """
import warnings, jax
from data_pipelines import input_pipeline
list(input_pipeline.tf.data.Dataset.range(2))
warnings.warn("Mine.")
"""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    command = [sys.executable, "-c", code]
    ended = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert (ended.stdout, ended.stderr) == ("", "<string>:5: UserWarning: Mine.\n")


def test_standard_error_may_be_replaced_by_anything_that_writes(monkeypatch):
    monkeypatch.setattr(sys, "stderr", types.SimpleNamespace(write=len, flush=lambda: None))
    assert list(progress.Bar("Reading", range(3))) == [0, 1, 2]
