import json
import os
import shutil

import pytest

from mmprompt_jax.cli import main


@pytest.fixture(scope="module")
def place(finished_run, table, tmp_path_factory):
    root = tmp_path_factory.mktemp("output")
    shutil.copytree(table, root / "data")
    shutil.copytree(table / "images", root / "new/images")
    for name in "run", "other":
        shutil.copytree(finished_run, root / name)
    rows = "id,image,text,split\na,images/test0.png,rain,test\nb,images/test1.png,farm,val\n"
    (root / "new/rows.csv").write_text(rows)
    (root / "soft.csv").symlink_to(root / "new/rows.csv")
    (root / "alias").symlink_to(root / "run")
    os.link(root / "new/rows.csv", root / "hard.csv")
    return root


def run(place, command, output):
    places = {"data.path": place / "data", "backbone.name": place / "data/backbone"}
    flags = [f"--config.{key}={path}" for key, path in places.items()]
    return main.run([*command.split(), f"--workdir={place}/run", f"--output={output}", *flags])


TABLE = "predict --input=soft.csv --split=test"
OF_ANY_COMMAND = [
    "run/config.json",
    "run/calibration.json",  # Though it does not exist.
    "alias/logits/test.npz",
    "run/checkpoints/12/progress/metadata",
    "other/results.json",
    "data/train.csv",
    "data/images/val0.png",
    "data/backbone/config.json",
]


@pytest.mark.parametrize(
    ("command", "output"),
    [
        *((x, path) for x in ("evaluate", TABLE, "predict --text=rain") for path in OF_ANY_COMMAND),
        *((TABLE, path) for path in ("soft.csv", "hard.csv", "new/rows.csv")),
        ("predict --input=new/rows.csv --split=test", "new/images/test1.png"),
        ("predict --image=new/images/test5.png", "new/images/test5.png"),
    ],
)
def test_output_replaces_no_input_and_no_file_of_a_run(place, command, output, monkeypatch, capsys):
    monkeypatch.chdir(place)
    path = place / output
    before = path.exists() and path.read_bytes()
    assert run(place, command, output) == 1
    assert "--output would overwrite" in capsys.readouterr().err
    assert (path.exists() and path.read_bytes()) == before


def test_output_replaces_any_other_file_even_beside_the_data(place):
    output = place / "data/scores.out"
    output.write_text("old")
    for command, start in ("predict --text=rain", "id,case,"), ("evaluate", "{"), ("evaluate", "{"):
        assert run(place, command, output) == 0
        assert output.read_text().startswith(start)


def test_output_spares_the_training_data_while_other_data_is_scored(place, capsys):
    stored = json.loads((place / "other/config.json").read_text())
    stored["config"]["data"]["path"] = str(place / "data")
    (place / "other/config.json").write_text(json.dumps(stored))
    flags = [f"--workdir={place}/other", f"--config.data.path={place}/new/rows.csv"]
    for name in "train.csv", "images/val0.png":
        assert main.run(["evaluate", *flags, f"--output={place}/data/{name}"]) == 1
        assert "--output would overwrite" in capsys.readouterr().err
