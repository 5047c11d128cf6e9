import base64
import copy
import json
import threading
from concurrent import futures

import jax
import pytest

import mmprompt_jax
from mmprompt_jax.cli import main
from mmprompt_jax.prediction import batcher, server
from mmprompt_jax.prediction.row_statistics import RowStatistics
from tests import tiny
from tests.serving import using
from tests.serving.using import ask, assert_right

LIMIT = 2_000_000
RAIN = {"text": "rain"}


@pytest.fixture(scope="module")
def port(model):
    with using.serving(using.with_gains(model), body_bytes=LIMIT, rows=60) as port:
        yield port


@pytest.fixture(scope="module")
def known(table, finished_run):
    return using.known_rows(table, finished_run)


@pytest.fixture
def gated(model, port):
    """A model that notes the size of each batch, and waits at its `gate` while that is shut."""
    own = copy.copy(model)
    own.gate, own.sizes, own.warm_up = threading.Event(), [], lambda: None

    def predict_rows(rows, coverage):
        rows = list(rows)
        own.sizes.append(len(rows))
        own.gate.wait(60)
        if any(len(row.example.get("text", ())) == 16 for row in rows):
            raise RuntimeError("A fault that this row causes.")
        return model.predict_rows(rows, coverage)

    own.predict_rows = predict_rows
    return own


def test_answers_are_evaluates_and_none_compiles(port, known):
    events = []

    def note(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        for count in 1, 2, 3, 7, len(known):
            status, reply = ask(port, body={"rows": [row for row, _, _ in known[-count:]]})
            assert status == 200
            for answer, (_, *expected) in zip(reply["predictions"], known[-count:], strict=True):
                assert_right(answer, *expected)
        assert ask(port, body={"rows": [{"text": "rain " * 50}]})[0] == 200
        rows = [row for row, _, _ in known[:7]]
        assert ask(port, body={"rows": rows, "explain": True, "coverage": 0.8})[0] == 200
        assert events == []
        jax.jit(lambda x: x + 1)(1)
        assert any("compile" in event for event in events)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def test_a_run_is_served_as_its_export_is(finished_run, known):
    with using.serving(mmprompt_jax.load(finished_run)) as port:
        _, reply = ask(port, body={"rows": [row for row, _, _ in known[:3]]})
    for answer, (_, *expected) in zip(reply["predictions"], known[:3], strict=True):
        assert_right(answer, *expected)


def test_an_explained_row_has_the_shapley_values_of_evaluates_probabilities(port, known):
    rows = [*(row for row, _, _ in known[:3]), {}]
    *answers, skipped = ask(port, body={"rows": rows, "explain": True})[1]["predictions"]
    for answer, (_, *expected) in zip(answers, known, strict=False):
        assert_right(answer, *expected)
        number = list(tiny.CLASSES).index(answer["prediction"])
        both, image, text = (probabilities[number] for _, _, probabilities in known[:3])
        prior = answer["prior"]
        effects = {
            "complete": [(text - prior + both - image) / 2, (image - prior + both - text) / 2],
            "missing_text": [0, image - prior],
            "missing_image": [text - prior, 0],
        }[answer["case"]]
        assert answer["effects"] == pytest.approx(
            {"text": effects[0], "image": effects[1]}, abs=1e-5
        )
        assert answer["explained"] == answer["prediction"]
        assert prior == pytest.approx(1 / 3, abs=0.03)  # The classes are about equally common.
    doubts = [(probabilities * (1 - probabilities)).sum() for _, _, probabilities in known[:3]]
    gains = [{}, {"text": doubts[1] / 2}, {"image": doubts[2] / 4}]
    assert [answer["gains"] for answer in answers] == [pytest.approx(x, abs=1e-5) for x in gains]
    assert [answer["collect"] for answer in answers] == [None, "text", "image"]
    added = [skipped[key] for key in ("explained", "prior", "effects", "gains", "collect")]
    assert added == [None, None, {}, {}, None]


def test_requests_that_wait_together_each_get_the_options_that_they_asked_for(
    model, known, monkeypatch
):
    gate, calls, answer_rows = threading.Event(), [], batcher.answer_rows
    queued, answer = [], batcher.Batcher.answer
    monkeypatch.setattr(batcher.Batcher, "answer", lambda *x: queued.append(x) or answer(*x))

    def gated_answer_rows(predictor, rows, options):
        calls.append(options)
        assert gate.wait(60)
        return answer_rows(predictor, rows, options)

    monkeypatch.setattr(batcher, "answer_rows", gated_answer_rows)
    row = known[2][0]
    options = [{}, {"coverage": 0.5}, {"coverage": 0.8}, {"coverage": 0.5}, {"explain": True}]
    with using.serving(model) as port, futures.ThreadPoolExecutor(5) as pool:
        replies = []
        for each in options:
            replies.append(pool.submit(ask, port, body={"rows": [row], **each}))
            using.wait_until(lambda: replies[-1].done() or (calls and len(queued) == len(replies)))
        gate.set()
        answers = [reply.result()[1]["predictions"][0] for reply in replies]
    assert calls == [(None, False), (0.5, False), (0.8, False), (None, True)]
    assert list(answers[0]) == ["case", "prediction", "probabilities", "notes"]
    for each, found in zip(options[1:4], answers[1:4], strict=True):
        assert found["set"] == model.predict(texts=row["text"], **each).sets[0]
    assert "set" not in answers[4] and list(answers[4]["effects"]) == ["text", "image"]


def test_a_model_without_held_out_rows_explains_but_refuses_a_coverage(model, caplog):
    unscored = using.cold(model)
    unscored.statistics = RowStatistics(why_not_fitted="Evaluate /home/me/run.")
    with using.serving(unscored) as port:
        (answer,) = ask(port, body={"rows": [RAIN], "explain": True})[1]["predictions"]
        status, refusal = ask(port, body={"rows": [RAIN], "coverage": 0.5})
    assert (answer["gains"], answer["collect"]) == ({"image": None}, None)
    assert status == 422 and "cannot give a coverage" in refusal["detail"]
    assert "/home/me" not in refusal["detail"] and "coverage. Evaluate /home/me" in caplog.text


def test_the_page_is_served_from_its_own_files_only(port):
    with using.connect(port) as connection:
        for path, kind in ("/", "text/html"), ("/page/main.js", "text/javascript"):
            connection.request("GET", path)
            response = connection.getresponse()
            assert response.read() and response.headers.get_content_type() == kind
            assert "script-src 'self';" in response.headers["Content-Security-Policy"]
    for path in "/page/absent.js", "/page/..%2Fserver.py":
        assert ask(port, path)[0] == 404


def test_hiding_an_input_is_leaving_it_out(port, known):
    row = known[0][0] | {"image": f"data:image/png;base64,{known[0][0]['image']}"}
    for hide, (_, *expected) in zip([[], ["text"], ["image"]], known, strict=False):
        assert_right(ask(port, body={"rows": [row], "hide": hide})[1]["predictions"][0], *expected)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"txet": "rain"}, "no column 'txet'. Did you mean 'text'"),
        ({"text": "a", "Text": "b"}, "twice"),
        ({"\ud83d": 1}, "no column"),
        ({"text": ["rain"]}, "is a list value"),
        ({"text": "a" * 1_000_001}, "the limit is 1,000,000"),
        ({"image": base64.b64encode(b"junk").decode()}, "is not a JPEG"),
        ({"image": 5}, "in base64"),
        ("rain", "is not {COLUMN: value}"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(port, row, cause):
    status, reply = ask(port, body={"rows": [*[RAIN] * 17, row]})
    assert (status, reply["row"]) == (422, 17) and cause in reply["detail"]


def test_no_request_can_name_a_file_or_an_address(port, table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = table / "images/test0.png"
    (tmp_path / "also").write_bytes(path.read_bytes())  # Its name is valid base64.
    values = str(path), "also", f"file://{path}", f"http://127.0.0.1:{port}/", {"path": str(path)}
    for value in (*values, base64.b64encode(bytes(path)).decode()):
        assert ask(port, body={"rows": [{"image": value}]})[0] == 422


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "is not JSON"),
        (b"\xff\xfe\xfa", 400, "is not JSON"),
        (b"[" * 100_000, 400, "is not JSON"),
        ([RAIN], 422, "The body must be"),
        ({}, 422, '"rows" must be a list'),
        ({"rows": []}, 422, '"rows" must be a list'),
        ({"rows": RAIN}, 422, '"rows" must be a list'),
        ({"rows": [RAIN], "hide": [["text"]]}, 422, "some of text, image"),
        ({"rows": [RAIN], "hide": ["\ud83d"]}, 422, "some of text, image"),
        ({"rows": [RAIN], "coverage": 90}, 422, "between 0 and 1"),
        ({"rows": [RAIN], "coverage": "0.9"}, 422, "between 0 and 1"),
        ({"rows": [RAIN], "coverage": float("nan")}, 422, "between 0 and 1"),
        ({"rows": [RAIN], "coverage": 0.999}, 422, "allows up to 0.8"),
        ({"rows": [RAIN], "explain": "yes"}, 422, "true or false"),
        ({"rows": [RAIN], "hdie": []}, 422, "The body must be"),
        ({"rows": [RAIN], "\ud83d": []}, 422, "The body must be"),
        ({"rows": [RAIN] * 61}, 413, "There are 61 rows, and the limit is 60"),
    ],
    ids=lambda x: repr(x)[:20],
)
def test_a_bad_body_is_refused(port, body, status, cause):
    found_status, reply = ask(port, body=body)
    assert (found_status, reply["row"]) == (status, None) and cause in reply["detail"]


def test_half_an_emoji_and_a_number_are_texts(port):
    status, reply = ask(port, body={"rows": [{"text": "rain \ud83d"}, {"text": 5}, {"text": "5"}]})
    assert status == 200 and reply["predictions"][1] == reply["predictions"][2]


def test_a_large_body_is_refused_before_it_is_read(port):
    with using.connect(port) as connection:
        connection.request("POST", "/predict", headers={"Content-Length": LIMIT + 1})
        assert connection.getresponse().status == 413  # Though none of it was sent.
    assert ask(port, body=iter([b" " * LIMIT, b" "]))[0] == 413  # In chunks, of no stated length.
    assert ask(port, body=json.dumps({"rows": [RAIN]}).ljust(LIMIT))[0] == 200


def test_waiting_requests_share_a_batch_and_overload_and_faults_spare_them(
    gated, known, monkeypatch
):
    queued, answer = [], server.Batcher.answer
    monkeypatch.setattr(server.Batcher, "answer", lambda *x: queued.append(x) or answer(*x))
    with using.serving(gated, requests=5) as port, futures.ThreadPoolExecutor(5) as pool:
        first, *others = (row for row, _, _ in known[:4])
        replies = [pool.submit(ask, port, body={"rows": [first]})]
        using.wait_until(lambda: gated.sizes)
        replies += [pool.submit(ask, port, body={"rows": [row]}) for row in others]
        faulty = pool.submit(ask, port, body={"rows": [{"text": "rain " * 20}]})
        using.wait_until(lambda: len(queued) == 5)
        assert ask(port, body={"rows": [RAIN]})[0] == 503
        assert ask(port, "/health")[0] == 200
        gated.gate.set()
        for reply, (_, *expected) in zip(replies, known, strict=False):
            assert_right(reply.result()[1]["predictions"][0], *expected)
        assert faulty.result()[0] == 500 and gated.sizes == [1, 4, 1, 1, 1, 1]
        assert ask(port, body={"rows": [RAIN]})[0] == 200


def test_it_is_ready_only_after_compiling_and_a_stalled_body_gives_up_its_place(gated):
    gated.warm_up = lambda: gated.gate.wait(60)
    with using.serving(gated, wait=False, requests=1, body_seconds=0.1) as port:
        assert ask(port, "/health") == (503, {"status": "starting"})
        assert ask(port, body={"rows": [RAIN]})[0] == 503
        gated.gate.set()
        using.wait_until(lambda: ask(port, "/health") == (200, {"status": "ready"}))
        with using.connect(port) as connection:
            connection.request("POST", "/predict", headers={"Content-Length": 10})
            assert connection.getresponse().status == 408
        assert ask(port, body={"rows": [RAIN]})[0] == 200


def test_the_schema_has_the_runs_columns_and_classes(port):
    operation = ask(port, "/openapi.json")[1]["paths"]["/predict"]["post"]
    request, reply = (
        x["content"]["application/json"]["schema"]["properties"]
        for x in (operation["requestBody"], operation["responses"]["200"])
    )
    cells = request["rows"]["items"]["properties"]
    assert {key: x.get("contentEncoding") for key, x in cells.items()} == {
        "text": None,
        "image": "base64",
    }
    assert reply["predictions"]["items"]["properties"]["prediction"]["anyOf"] == [
        {"enum": ["dawn", "farm", "rain"], "type": "string"},
        {"type": "null"},
    ]
    assert list(request) == ["rows", "hide", "coverage", "explain"]
    body = {"rows": [RAIN], "coverage": 0.8, "explain": True}
    (answer,) = ask(port, body=body)[1]["predictions"]
    assert list(answer) == list(reply["predictions"]["items"]["properties"])


def test_the_command_listens_on_loopback_and_says_if_the_port_is_taken(
    exported, port, monkeypatch, capsys
):
    addresses = []
    monkeypatch.setattr(server.Server, "serve_on", lambda _, x: addresses.append(x.getsockname()))
    assert main.run(["serve", f"--workdir={exported}", "--port=0"]) == 0
    assert addresses[0][0] == "127.0.0.1"
    assert main.run(["serve", f"--workdir={exported}", f"--port={port}"]) == 1
    assert "already in use" in capsys.readouterr().err
