import csv

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from PIL import Image

from data_pipelines.dataset import Example
from data_pipelines.errors import UserError
from data_pipelines.modalities.images import ImageRule
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.settings import DataSettings
from tests.data_pipelines.samples import PREPROCESSOR, REFERENCE, TOKENIZER


def test_tokens_and_sizes_match_the_authors_code():
    expected = safetensors.numpy.load_file(REFERENCE / "expected.safetensors")
    preprocessor = Preprocessor(TOKENIZER, 64, ImageRule("vilt", 384, 32))
    rows = list(csv.DictReader((REFERENCE / "examples.csv").read_text().splitlines()))
    assert len(rows) == 7
    for i, row in enumerate(rows):
        example = preprocessor.encode(row["text"], row["image"] and REFERENCE / row["image"])
        assert (example.tokens is None) + 2 * (example.image is None) == expected["missing_case"][i]
        if row["text"]:
            real = expected["token_mask"][i].astype(bool)
            np.testing.assert_array_equal(example.tokens, expected["token_ids"][i][real])
        if row["image"]:
            image = Image.open(REFERENCE / row["image"]).convert("RGB")
            size = expected["resized_hw"][i][::-1].tolist()
            np.testing.assert_array_equal(
                example.image, image.resize(size, Image.Resampling.BICUBIC)
            )


def test_blank_input_is_absent():
    assert PREPROCESSOR.encode(" \t\xa0\n", " ") == Example()


def test_cutting_is_reported_and_leaves_the_callers_tokenizer_alone():
    assert not PREPROCESSOR.tokenize("a " * 14)[1]
    tokens, was_cut = PREPROCESSOR.tokenize("a " * 15)
    assert (len(tokens), was_cut, tokens[-1]) == (16, True, TOKENIZER.token_to_id("[SEP]"))
    assert TOKENIZER.truncation is None


def test_unknown_tokens_are_counted_for_a_sentencepiece_vocabulary_too():
    pieces = [("a", -1.0), ("<unk>", 0.0)]
    unigram = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=1))
    assert Preprocessor(unigram, 8, None).count_tokens(["aba", "", "a" * 20]) == (11, 1)


def test_text_beyond_the_limit_is_refused():
    with pytest.raises(UserError, match="limit is 1,000,000"):
        PREPROCESSOR.encode("x" * 1_000_001, None)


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
