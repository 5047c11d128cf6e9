import csv

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from PIL import Image

from data_pipelines.dataset import Row
from data_pipelines.errors import UserError
from data_pipelines.modalities.text import Text
from data_pipelines.settings import DataSettings
from tests.data_pipelines import samples
from tests.data_pipelines.samples import PREPROCESSOR, REFERENCE, TOKENIZER


def encode(**inputs):
    return PREPROCESSOR.encode(Row("", inputs))


def test_tokens_and_sizes_match_the_authors_code():
    expected = safetensors.numpy.load_file(REFERENCE / "expected.safetensors")
    preprocessor = samples.preprocessor(64, ("vilt", 384, 32))
    rows = list(csv.DictReader((REFERENCE / "examples.csv").read_text().splitlines()))
    assert len(rows) == 7
    for i, row in enumerate(rows):
        example = samples.example_of(
            preprocessor, text=row["text"], image=row["image"] and REFERENCE / row["image"]
        )
        assert ("text" not in example) + 2 * ("image" not in example) == expected["missing_case"][i]
        if row["text"]:
            real = expected["token_mask"][i].astype(bool)
            np.testing.assert_array_equal(example["text"], expected["token_ids"][i][real])
        if row["image"]:
            image = Image.open(REFERENCE / row["image"]).convert("RGB")
            size = expected["resized_hw"][i][::-1].tolist()
            np.testing.assert_array_equal(
                example["image"], image.resize(size, Image.Resampling.BICUBIC)
            )


def test_blank_input_is_absent():
    assert encode(text=" \t\xa0\n", image=" ").problem == "it has neither text nor image"


def test_cutting_is_reported_and_leaves_the_callers_tokenizer_alone():
    assert not encode(text="a " * 14).cut
    _, example, was_cut, _ = encode(text="a " * 15)
    tokens = example["text"]
    assert (len(tokens), was_cut, tokens[-1]) == (16, True, TOKENIZER.token_to_id("[SEP]"))
    assert TOKENIZER.truncation is None


def test_unknown_tokens_are_counted_for_a_sentencepiece_vocabulary_too():
    pieces = [("a", -1.0), ("<unk>", 0.0)]
    unigram = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=1))
    assert Text("text", unigram, 8).count_tokens(
        Row("", {"text": "aba"}, choices=("", "a" * 20))
    ) == (11, 1)


def test_text_beyond_the_limit_is_refused():
    assert "limit is 1,000,000" in encode(text="x" * 1_000_001).problem


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "mm_imdb"}, "Did you mean 'mmimdb'"),
        ({"max_text_length": 2}, "at least 3"),
        ({"val_share": 0.5, "test_share": 0.5}, "less than 1"),
        ({"encoding": "zip"}, "data.encoding"),
    ],
)
def test_impossible_settings(settings, message):
    with pytest.raises(UserError, match=message):
        DataSettings(**settings)
