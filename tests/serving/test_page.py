"""The page in Chromium, for each kind of input and of task: pytest -m slow tests/serving."""

import dataclasses
import json
import re

import numpy as np
import pytest

import mmprompt_jax
from tests import media, tiny, tiny_language
from tests.data_pipelines.samples import write, write_csv
from tests.serving import browser, using

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=document.title='ran'>"


def trained(folder, make_row, **settings):
    """Returns a model that is trained on 96 made-up rows, and checked on 48."""
    rng = np.random.default_rng(0)
    for split, count in ("train", 96), ("val", 48), ("test", 8):
        write_csv(folder / f"{split}.csv", [make_row(rng) for _ in range(count)])
    values = {
        "data.path": str(folder),
        "backbone.name": "",
        "prompt.kind": "none",
        "missing.train.rate": 0.5,
        "missing.val.rate": 0.0,
        "train.batch_size": 16,
        "train.epochs": 8,
        "runtime.max_shapes": 1,
        "optimizer.head.learning_rate": 1e-2,
    }
    values |= {key.replace("__", "."): value for key, value in settings.items()}
    mmprompt_jax.train(mmprompt_jax.load_config("table", values), folder / "run")
    return using.cold(mmprompt_jax.load(folder / "run"))


def shown(page, table_id):
    """Returns the text at the end of each of a table's rows, by the name at its start."""
    names = page.texts(f"#{table_id} th")
    return dict(zip(names, page.texts(f"#{table_id} td:last-child"), strict=True))


def number_in(text):
    return float(re.search(r"[-+]?[\d,]*\.?\d+", text)[0].replace(",", ""))


def assert_shows(page, explanations, scale=100, tolerance=0.051):
    """Checks the set, the effects and the gains on the page against those given in Python."""
    names = explanations.inputs
    gains = {
        name: gain for name, gain in zip(names, explanations.gains[0], strict=True) if gain >= 0
    }
    effects = dict(zip(names, explanations.effects[0], strict=True))
    effects = {name: effect for name, effect in effects.items() if name not in gains}
    for table_id, expected in ("effects", effects), ("gains", gains):
        found = {name: number_in(text) for name, text in shown(page, table_id).items()}
        scaled = {name: scale * value for name, value in expected.items()}
        assert found == pytest.approx(scaled, abs=tolerance)
    prior = number_in(page.text("#explained").partition("would be ")[2])
    assert prior == pytest.approx(scale * explanations.priors[0], abs=tolerance)
    assert (explanations.collect[0] or "no input is missing") in page.text("#collect")
    if sets := explanations.predictions.sets:
        assert page.texts("#set li") == [str(label) for label in sets[0]]


def test_a_text_with_an_image(page, model, table, finished_run):
    marked, known = using.cold(using.with_gains(model)), using.known_rows(table, finished_run)[:3]
    marked.classes = names = tuple(f"{name} {MARKUP}" for name in model.classes)
    task = dataclasses.replace(model.description.task, classes=names)
    marked.description = dataclasses.replace(model.description, task=task)
    text, image = known[0][0]["text"], table / "images/test0.png"

    def assert_answers(case, probabilities, coverage=0.8, **inputs):
        page.wait_for("#case", case)
        ranked = sorted(zip(probabilities, names, strict=True), reverse=True)
        assert list(shown(page, "classes").items()) == [(name, f"{p:.1%}") for p, name in ranked]
        assert page.text("#prediction") == ranked[0][1]
        assert_shows(page, marked.explain(**inputs, coverage=coverage))

    with using.serving(marked) as port:
        page.start(port)
        classes = f"{names[0]}, {names[1]} or {names[2]}"
        assert f"reads a text and an image, and predicts the class: {classes}." in page.text(
            "#purpose"
        )
        page.type("textarea", text)
        assert_answers("From text, without image.", known[2][2], texts=text)
        page.choose("input[type=file]", image)
        assert_answers("From text and image.", known[0][2], texts=text, images=image)
        assert page.text("#notes") == ""
        page.click("input[name=text]")
        assert_answers("From image, without text.", known[1][2], images=image)
        page.click("input[name=image]")
        page.wait_for("#status", "Tick an input")
        assert page.text("#answer") == ""
        page.click("input[name=text]")
        page.wait_for("#promise", "at least 80%")
        # The four complete rows of validation are too few to promise more.
        assert page.get("#coverage", "innerText").split() == ["50%", "80%"]
        page.get("#coverage", "focus()")
        page.press("Home", 36)
        page.wait_for("#promise", "at least 50%")
        assert_answers("From text, without image.", known[2][2], coverage=0.5, texts=text)
        page.type("textarea", "rain " * 50)
        page.wait_for("#notes", "cut short")
        assert page.value("document.images.length") == 1


def test_a_sound(page, tmp_path):
    def make_row(rng):
        label = int(rng.integers(2))
        name = f"{rng.integers(10**9)}.wav"
        tone = np.sin(np.arange(3000) * [0.1, 1.5][label]) * rng.uniform(0.2, 0.6)
        write(tmp_path / name, media.write("wav", media.sound(tone)))
        return {"recording": name, "label": label}

    model = trained(
        tmp_path,
        make_row,
        data__inputs="recording=audio",
        backbone__audio=str(tiny.ROOT / "tests/reference/towers/whisper"),
        missing__train__rate=0.0,
    )
    sound = tmp_path / make_row(np.random.default_rng(1))["recording"]
    expected = model.explain(inputs={"recording": sound}, coverage=0.9)
    with using.serving(model) as port:
        page.start(port)
        purpose = "This model reads recording (a sound), and predicts the class: 0 or 1."
        assert page.text("#purpose") == purpose
        page.drop(".drop", tmp_path / "train.csv")
        page.wait_for("#problem", "is no sound or video file")
        page.drop("h1", sound)
        page.wait_for("#case", "From recording.")
        assert page.text("#prediction") == str(expected.predictions.labels[0])
        assert_shows(page, expected)
        browser.wait_until(lambda: page.get("audio", "readyState"))
        assert page.get("audio", "duration") == pytest.approx(3000 / 16_000, abs=0.01)


def test_a_table_with_several_labels(page, tmp_path):
    marked = "<b>colour</b>"

    def make_row(rng):
        weight, colour, age = rng.uniform(0, 10), rng.choice(["red", "blue"]), rng.uniform(0, 80)
        labels = [colour, *["heavy"] * int(weight > 5), *["old"] * int(age > 40)]
        row = {"weight": f"{weight:.1f}", marked: colour, "sold": f"2024-01-{rng.integers(10, 29)}"}
        return row | {"age": f"{age:.1f}", "label": "|".join(labels)}

    inputs = f"goods=table:weight+{marked}+sold,buyer=table:age"
    model = trained(tmp_path, make_row, data__inputs=inputs)
    with using.serving(model) as port:
        page.start(port)
        assert "says which of blue, heavy, old and red apply" in page.text("#purpose")
        assert page.texts(".fields label") == ["weight", marked, "sold", "age"]
        hints = page.value(
            "[...document.querySelectorAll('.fields input')].map(x => x.placeholder)"
        )
        assert hints == ["A number", "A category", "A date", "A number"]

        page.type(f"[name='{marked}']", MARKUP)
        page.wait_for("#prediction", "No prediction")
        assert f"in the column {marked} was not learned" in page.texts("#notes li")[0]
        assert page.texts("h3") == []
        page.type(f"[name='{marked}']", "Red")
        page.type("[name=weight]", "900")
        page.wait_for("#notes", "900 in the column weight is far outside")
        assert page.text("#case") == "From goods, without buyer."
        expected = model.explain(
            [{"weight": 900, marked: "red", "sold": "", "age": ""}], coverage=0.9
        )
        assert page.text("#prediction") == ", ".join(expected.predictions.labels[0])
        assert_shows(page, expected)
        assert page.value("document.querySelectorAll('b, img').length") == 0


def test_a_regression(page, tmp_path):
    def make_row(rng):
        rooms, site = int(rng.integers(1, 7)), rng.normal(size=2).round(2)
        price = 1000 + 100 * rooms + 150 * site[0] + rng.normal(0, 10)
        return {"rooms": rooms, "site": json.dumps(site.tolist()), "price": f"{price:.2f}"}

    inputs = "house=table:rooms,site=features"
    model = trained(
        tmp_path,
        make_row,
        data__inputs=inputs,
        data__columns__label="price",
        head__experts=True,
        head__stack=True,
    )

    def assert_answers(case, **inputs):
        """Returns the interval's width."""
        page.wait_for("#case", case)
        expected = model.explain(inputs=inputs, coverage=0.9)
        low, high = expected.predictions.intervals[0]
        assert page.text("#prediction") == f"{expected.predictions.labels[0]:,.0f}"
        assert page.text("#range") == f"The range is {low:,.0f} to {high:,.0f}."
        assert_shows(page, expected, scale=1, tolerance=0.51)
        assert page.text("#classes") == ""
        return high - low

    with using.serving(model) as port:
        page.start(port)
        assert "and estimates price." in page.text("#purpose")
        page.type("[name=rooms]", "5")
        page.type("textarea", "-1, oops")
        page.wait_for("#problem", "Write site as numbers with commas between them.")
        page.type("textarea", "[1, 2, 3]")
        page.wait_for("#problem", "The site features are 3 wide, not 2.")
        page.type("textarea", "-1, 0.5")
        house, site = {"rooms": 5}, np.array([-1, 0.5])
        complete = assert_answers("From house and site.", house=house, site=site)
        page.click("input[name=house]")
        assert assert_answers("From site, without house.", site=site) > complete


def test_a_multiple_choice_question(page, tmp_path):
    rng, words = np.random.default_rng(0), tiny_language.THINGS
    for split in "train", "val", "test":
        rows = [
            {"text": " ".join(rng.choice(words, 3)), "a0": rng.choice(words)}
            | {"a1": rng.choice(words), "label": number % 2}
            for number in range(24)
        ]
        write_csv(tmp_path / f"data/{split}.csv", rows)
    changes = {"data.template": "{text} {choice} [MASK]", "train.max_steps": 1}
    backbone = tiny_language.write_bert(tmp_path / "model")
    config = tiny_language.config("table", tmp_path / "data", backbone, **changes)
    mmprompt_jax.train(config, tmp_path / "run")
    model = using.cold(mmprompt_jax.load(tmp_path / "run"))
    question, choices = words[0], {"a0": words[1], "a1": words[2]}
    expected = model.explain(texts=question, choices=list(choices.values()), coverage=0.9)
    with using.serving(model) as port:
        page.start(port)
        assert "chooses among 2 candidate answers" in page.text("#purpose")
        page.type("textarea", question)
        page.type("[name=a0]", choices["a0"])
        page.wait_for("#status", "Fill in a1.")
        page.type("[name=a1]", choices["a1"])
        page.wait_for("#case", "From text.")
        names = {
            label: f"{name}: {choices[name]}" for name, label in model.description.labels.items()
        }
        assert page.text("#prediction") == names[expected.predictions.labels[0]]
        assert page.texts("#set li") == [names[label] for label in expected.predictions.sets[0]]
