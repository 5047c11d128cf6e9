"""Prepares small tables whose cells and labels are written in odd but ordinary ways."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from scipy import stats

from data_pipelines.dataset import DataRules
from data_pipelines.errors import UserError
from data_pipelines.formats import numbers
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.modalities.table import TableModality
from tests.data_pipelines import samples

FACTS = Preprocessor((TableModality("facts", ("fact",)),))
# The normal scores of six different numbers, in rising order.
SCORES = stats.norm.ppf((np.arange(6) + 0.5) / 6)


@pytest.fixture
def read(tmp_path, prepared):
    """Prepares a column, and returns [score, code] of its training cells and of further ones.

    Training has five copies of each cell, so that none is too rare to be learned.
    """

    def read(training, further=(), labels="ab", preprocessor=FACTS, copies=5, **settings):
        for split, cells in (
            ("train", [*training] * copies),
            ("val", training),
            ("test", further or training),
        ):
            names = [labels[number % len(labels)] for number in range(len(cells))]
            table = pa.table({"fact": list(cells), "label": names})
            pa.parquet.write_table(table, tmp_path / f"{split}.parquet")
        dataset = prepared(tmp_path, preprocessor, inputs="facts=table:fact", **settings)
        return [
            np.array(
                [example["facts"][0] for example in samples.examples_of(dataset.splits[split])]
            )
            for split in ("val", "test")
        ]

    return read


@pytest.mark.parametrize(
    ("training", "further"),
    [
        pytest.param([True, False] * 2, [1, 0], id="flags"),
        pytest.param(["2023-02-01", "2024-10-01"], [1675209600000, 1727740800000], id="epoch"),
    ],
)
def test_other_spellings_are_encoded_as_the_training_cells(read, training, further):
    trained, respelt = read(training, further)
    assert trained[0].tolist() != trained[1].tolist()
    assert respelt.tolist() == trained[:2].tolist()


@pytest.mark.parametrize(
    "rising",
    [
        pytest.param(
            [
                f"0{month}/{day}/2024 0{month}:52:01 PM"
                for month in (1, 2, 3)
                for day in ("03", "22")
            ],
            id="dates",
        ),
        pytest.param([datetime.timedelta(hours=9 * n) for n in range(-1, 5)], id="durations"),
        pytest.param(["9", "075", "240", "292", "358", "663"], id="one padded number"),
        pytest.param(
            ["$(1,683.26)", "$(5.00)", "$0.00", "$3.50", "$744.72", "$1,120.34"], id="brackets"
        ),
    ],
)
def test_a_column_keeps_the_order_of_its_values(read, rising):
    trained, _ = read(rising)
    np.testing.assert_allclose(trained[:, 0], SCORES, atol=1e-6)


@pytest.mark.parametrize(("trained_as", "given_as"), [("2134", "02134"), ("02134", "2134")])
def test_a_code_matches_with_and_without_its_zeros(read, trained_as, given_as):
    as_codes = Preprocessor((TableModality("facts", ("fact",), categories=("fact",)),))
    _, respelt = read([trained_as, "90210"] * 2, [given_as, "90210"], preprocessor=as_codes)
    assert respelt[:, 1].tolist() == [1, 2]


def test_na_is_a_category_if_it_is_no_marker(read):
    trained, _ = read(["NA", "EU"] * 2, missing_markers="")
    assert trained[:, 1].tolist() == [2, 1, 2, 1]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["3 janvier 2024", "4 février 2024"], "none of its 2 .* such as '3 janvier 2024'.*row 1"),
        (["", "-"], "it is empty in every training row"),
    ],
)
def test_a_column_that_yields_nothing_is_refused(read, cells, cause):
    with pytest.raises(UserError, match=f"Nothing can be learned from the column fact: {cause}"):
        read(cells, copies=1)


@pytest.mark.parametrize("label", ["-", "?", "#VALUE!", "#REF!", "None"])
def test_a_placeholder_is_no_label(read, label):
    with pytest.raises(UserError, match=r"train\.parquet, row 3: it has no label"):
        read(range(3), labels=["spam", "ham", label])


@pytest.mark.parametrize(
    ("labels", "settings"), [(["+", "-"], {}), (["None", "Mild"], {"missing_markers": ""})]
)
def test_a_placeholder_can_be_a_class(read, labels, settings):
    trained, _ = read(range(4), labels=labels, **settings)
    assert len(trained) == 4


@pytest.mark.parametrize(
    "near", ["garden chair.", "Garden_chair", "'garden chair'", "gárden chair"]
)
def test_near_labels_are_refused(read, near):
    with pytest.raises(UserError, match="spells a label in more than one way"):
        read(range(3), labels=["garden chair", "lamp", near])


def test_signs_keep_labels_apart(read):
    labels = ["C", "C++", "C#", "A", "A-", "1", "-1", "1-2", "12", "10"]
    trained, _ = read(range(10), labels=labels, task="single_label")
    assert len(trained) == 10


def test_a_few_repeated_fractions_need_a_task_unless_the_run_is_older(read):
    codes = ["250.00", "401.9", "486"]
    with pytest.raises(UserError, match=r"only 3 different numbers.*Set data\.task"):
        read(range(30), labels=codes)
    fitted = (("facts", FACTS.modalities[0].fit(("", [n]) for n in range(30))),)
    older = Preprocessor(FACTS.modalities, DataRules(2, fitted=fitted))
    assert len(read(range(30), labels=codes, preprocessor=older)[0]) == 30


def test_a_message_spells_columns_as_the_user_did(tmp_path, prepared):
    samples.write(tmp_path / "train.csv", "sp_attack,Sp Def,label\n1,2,a\n3,4,b\n")
    with pytest.raises(UserError, match="no column 'sp_atack', only sp_attack, Sp Def, label"):
        prepared(tmp_path, FACTS, inputs="facts=table:sp_atack")


def test_only_short_cells_are_remembered():
    texts_read = []
    read = numbers.cached_if_short(lambda text: texts_read.append(text) or len(text))
    long = "1" * (numbers.MAX_LENGTH + 1)
    assert [read(text) for text in ("12", long, "12", long)] == [2, len(long)] * 2
    assert texts_read == ["12", long, long]
