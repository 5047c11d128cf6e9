import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from data_pipelines.errors import UserError
from data_pipelines.modalities.templates import PADDING, Template
from data_pipelines.settings import DataSettings
from tests import tiny_language
from tests.tiny_language import WORDS

CHOICE = "Question: {question} Is it '{choice}'? [MASK]. Subtitles: {subtitles}"


def words(tokens):
    return " ".join(WORDS[token] for token in tokens if token != PADDING)


def test_each_candidate_gets_the_template():
    template = Template(CHOICE, tiny_language.tokenizer(), 40)
    tokens, was_cut = template.encode(
        "what\N{FULLWIDTH QUESTION MARK} ", ["red.", "the cat"], "dog"
    )
    assert not was_cut
    assert [words(row) for row in tokens.reshape(2, -1)] == [
        f"[CLS] question : what ? is it ' {choice} ' ? [MASK] . subtitles : dog [SEP]"
        for choice in ("red", "the cat")
    ]
    bare = "[CLS] question : is it ' red ' ? [MASK] . subtitles : [SEP]"
    assert words(template.encode(choices=["red"])[0]) == bare


def test_subtitles_are_cut_first_and_then_the_question():
    def cut(limit):
        template = Template(CHOICE, tiny_language.tokenizer(), limit)
        return words(template.encode("what cat dog", ["red"], "bus key bag " * 99)[0])

    middle = "is it ' red ' ? [MASK] . subtitles :"
    assert cut(20) == f"[CLS] question : what cat dog ? {middle} bus key [SEP]"
    assert cut(15) == f"[CLS] question : what {middle} [SEP]"
    with pytest.raises(UserError, match="alone has 13 tokens"):
        cut(12)


@given(
    st.lists(st.sampled_from(["[MASK]", "[SEP]", "cat", "{text}", " "])),
    st.integers(6, 20),
)
def test_whatever_the_text_there_is_one_mask(pieces, limit):
    template = Template("{text} Answer: [MASK].", tiny_language.tokenizer(), limit)
    found = words(template.encode("".join(pieces))[0])
    assert found.endswith("answer : [MASK] . [SEP]")
    assert found.count("[MASK]") == found.count("[SEP]") == 1
    assert len(found.split()) <= limit


def test_a_sentencepiece_vocabulary_does_not_find_special_tokens_in_text():
    pieces = ["[UNK]", "[CLS]", "[SEP]", "[MASK]", "▁", "[", "MASK", "]"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(x, -1.0) for x in pieces], 0))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.add_special_tokens(pieces[:4])
    tokens, _ = Template("{text} [MASK]", tokenizer, 20).encode("[MASK]")
    assert "".join(pieces[token] for token in tokens) == "[CLS]▁▁[▁MASK][MASK][SEP]"


def test_an_answer_is_its_first_five_tokens():
    template = Template("{text} [MASK]", tiny_language.tokenizer(), 20)
    assert words(template.answer("the_red cat is the dog")) == "the red cat is the"


@pytest.mark.parametrize(
    ("name", "template", "cause"),
    [
        ("table", "{txt}", "cannot have {txt}"),
        ("table", "{text", "lone brace"),
        ("table", "{text} [MASK] [MASK]", "at most"),
        ("table", "{text} {choice}", r"and a \[MASK\] too"),
        ("tvqa", "{text} [MASK]", "for multiple choice"),
        ("tvqa", "", "without data.template"),
        ("demo", "{text}", "with data.template"),
    ],
)
def test_impossible_templates_are_refused(name, template, cause):
    with pytest.raises(UserError, match=cause):
        DataSettings(name=name, template=template)
