import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_pipelines import missing
from data_pipelines.dataset import IMAGE_TEXT, Index
from data_pipelines.errors import UserError

sizes, percents, seeds = st.integers(0, 400), st.integers(0, 100), st.integers(0, 2**32)


def index_of(items, cases=0):
    count = len(items)
    zeros = np.zeros(count, np.int32)
    ids, items = np.arange(count).astype(str), np.array(items).astype(str)
    return Index(ids, items, zeros + np.array(cases, np.int32))


def draw(index, rate=0.7, missing_type="both", seed=0, split="train", modalities=IMAGE_TEXT):
    return missing.draw_cases(
        index, modalities, missing_type=missing_type, rate=rate, seed=seed, split=split
    )


@given(sizes, percents, seeds, st.sampled_from(["text", "image", "both"]))
def test_counts_are_exact_for_any_size_and_rate(size, percent, seed, missing_type):
    hidden = size * percent // 100
    without_image = {"text": 0, "image": hidden, "both": hidden // 2}[missing_type]
    counts = np.bincount(
        draw(index_of(range(size)), percent / 100, missing_type, seed), minlength=3
    )
    assert counts.tolist() == [size - hidden, hidden - without_image, without_image]


def test_the_rate_is_not_rounded_down_by_floating_point():
    assert np.count_nonzero(draw(index_of(range(90)))) == 63


@given(st.lists(st.integers(0, 30)), percents, seeds)
def test_an_items_examples_share_a_case_and_count_once(items, percent, seed):
    index = index_of(items)
    pairs = set(zip(items, draw(index, percent / 100, seed=seed).tolist(), strict=True))
    assert len(pairs) == len(set(items))
    assert sum(case > 0 for _, case in pairs) == len(pairs) * percent // 100
    resampled = missing.resample(index.cases, index, IMAGE_TEXT, seed=seed, epoch=1)
    assert len(set(zip(items, resampled.tolist(), strict=True))) == len(set(items))


@given(st.lists(st.integers(0, 2)), percents, seeds)
def test_real_cases_are_kept_and_do_not_count_towards_the_rate(real, percent, seed):
    index = index_of(range(len(real)), real)
    absent, drawn = index.cases > 0, draw(index, percent / 100, seed=seed)
    resampled = missing.resample(index.cases, index, IMAGE_TEXT, seed=seed, epoch=0)
    assert index.cases.tolist() == real
    assert drawn[absent].tolist() == resampled[absent].tolist() == index.cases[absent].tolist()
    assert np.count_nonzero(drawn[~absent]) == real.count(0) * percent // 100


@given(st.permutations(range(25)), percents, percents)
def test_masks_ignore_row_order_and_grow_with_the_rate(order, first, second):
    low, high = sorted([first / 100, second / 100])
    fewer, more = draw(index_of(range(25)), low), draw(index_of(range(25)), high)
    np.testing.assert_array_equal(draw(index_of(order), low), fewer[order])
    np.testing.assert_array_equal(more[fewer > 0], fewer[fewer > 0])


@pytest.mark.parametrize("change", [{"seed": 1}, {"split": "val"}, {"split": "test"}])
def test_seeds_and_splits_are_independent(change):
    index = index_of(range(10_000))
    agreement = np.mean(draw(index) == draw(index, **change))
    assert agreement == pytest.approx(0.3**2 + 2 * 0.35**2, abs=0.02)  # Four standard errors.


def test_resampling_is_even_and_new_each_epoch():
    index = index_of(range(10_000))
    first, second = (
        missing.resample(index.cases, index, IMAGE_TEXT, seed=0, epoch=e) for e in (0, 1)
    )
    np.testing.assert_allclose(
        np.bincount(3 * first + second) / len(index), [1 / 9] * 9, atol=0.013
    )


@given(st.integers(2, 5), sizes, percents)
def test_any_number_of_modalities_share_the_rate_equally(count, size, percent):
    modalities = tuple("abcde"[:count])
    cases = collections.Counter(
        draw(index_of(range(size)), percent / 100, modalities=modalities).tolist()
    )
    shares = [cases[case] for case in range(1, 2**count - 1)]
    assert sum(shares) == size - cases[0] == size * percent // 100
    assert max(shares) - min(shares) <= 1


def test_an_unknown_type_names_the_nearest():
    with pytest.raises(UserError, match="Did you mean 'image'"):
        draw(index_of(range(3)), missing_type="images")


def test_a_lone_modality_is_never_hidden():
    assert (
        missing.cases_of_type("text", ("text",)) == missing.cases_of_type("both", ("text",)) == []
    )
