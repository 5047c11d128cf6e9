"""A source in the user's own file, from the config to a report."""

import csv
import sqlite3

import pytest

import mmprompt_jax
from mmprompt_jax import UserError
from tests import tiny

SOURCE = """
import dataclasses, sqlite3
from mmprompt_jax import Row, Source

@dataclasses.dataclass(frozen=True)
class Rows(Source):
    file: str = ""

    def rows(self, split):
        query = "select id, text, image, label from pets where split = ? order by rowid"
        for name, text, image, label in sqlite3.connect(self.file).execute(query, [split]):
            yield Row(name, {"text": text, "image": image}, label)
"""
CONFIG = """
from mmprompt_jax import load_config, use

def get_config():
    config = load_config("table")
    config.data.name = use(config, "db", "database:Rows")
    return config
"""


def test_a_database_trains_as_its_table_does_and_is_never_stale(table, finished_run, tmp_path):
    (tmp_path / "database.py").write_text(SOURCE)
    (tmp_path / "mine.py").write_text(CONFIG)
    database = sqlite3.connect(tmp_path / "pets.db", isolation_level=None)
    database.execute("create table pets (id, image, text, label, split)")
    for split in ("train", "val", "test"):
        for row in csv.DictReader((table / f"{split}.csv").read_text().splitlines()):
            row["image"] = (table / row["image"]).read_bytes()
            database.execute("insert into pets values (?, ?, ?, ?, ?)", [*row.values(), split])
    overrides = tiny.overrides(table, data__path="", db__file=str(tmp_path / "pets.db"))
    config, workdir = mmprompt_jax.load_config(tmp_path / "mine.py", overrides), tmp_path / "run"

    results, expected = mmprompt_jax.train(config, workdir), mmprompt_jax.evaluate(finished_run)
    assert results["metrics"]["test"] == expected["metrics"]["test"]
    assert mmprompt_jax.evaluate(workdir, trust_code=True)["test"] == expected["test"]
    assert "database:Rows" in mmprompt_jax.report(workdir).read_text()
    with pytest.raises(UserError, match="--trust-code"):
        mmprompt_jax.evaluate(workdir)

    database.execute("update pets set text = 'rain' where id = 'train0'")
    with pytest.raises(UserError, match="The data has changed"):
        mmprompt_jax.train(config, workdir)
