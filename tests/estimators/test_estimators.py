"""Whole fits of the scikit-learn estimators."""

import pickle
import subprocess
import sys
import tempfile
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import mmprompt_jax
from mmprompt_jax import Classifier, Regressor, Stopped, UserError
from mmprompt_jax.prediction import from_run
from mmprompt_jax.pretrained import backbones
from mmprompt_jax.runs.folder import RunFolder
from mmprompt_jax.runs.training_rows import TrainingRows
from mmprompt_jax.training import job
from tests import tiny

ROWS = 60
TOWERS = tiny.ROOT / "tests/reference/towers"


def shop(rows=ROWS, seed=0):
    """The class shows in the column "label". The run sorts "B" after "a", and NumPy before."""
    rng = np.random.default_rng(seed)
    numbers = np.arange(rows) % 3
    X = pd.DataFrame(
        {
            "id": [f"secret{n}" for n in range(rows)],
            "label": numbers * 10 + rng.normal(size=rows),
            "weight, kg": rng.normal(size=rows),
        }
    )
    return X, np.array(["a", "B", "NA"])[numbers]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A classifier, its warnings, and the folder that had to take all that it wrote."""
    folder = tmp_path_factory.mktemp("fit")
    X, y = shop()
    X.iloc[0, 1:] = np.nan
    weights = np.where(np.arange(ROWS) == 1, 0, 1)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.chdir(folder)
        patch.setattr(tempfile, "tempdir", str(folder))
        patch.setenv("MMPROMPT_CACHE", str(folder / "cache"))
        classifier = Classifier().fit(X, y, sample_weight=weights, groups=np.arange(ROWS) // 2)
        classifier.predict(X[1:])
    return classifier, [str(x.message) for x in caught if x.category is UserWarning], folder


def test_a_classifier_learns_and_answers_in_the_order_of_its_classes(fitted):
    classifier, _, _ = fitted
    X, y = shop(30, seed=1)
    assert classifier.kinds_ == {"id": "ignore", "label": "table", "weight, kg": "table"}
    assert classifier.classes_.tolist() == ["B", "NA", "a"]
    np.testing.assert_array_equal(classifier.predict(X), y, strict=True)
    probabilities = classifier.predict_proba(X)
    np.testing.assert_array_equal(classifier.classes_[probabilities.argmax(1)], y)
    np.testing.assert_allclose(probabilities.sum(1), 1)


def test_a_fit_warns_only_of_the_users_rows_and_leaves_no_files(fitted):
    _, messages, folder = fitted
    assert messages == ["1 of 60 rows, first row 1, have no input and are left out."]
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert [path for path in files if "compiled" not in path.parts] == []
    assert {path.name for path in folder.iterdir()} <= {"cache"}


def test_a_row_without_inputs_gets_the_classes_shares(fitted):
    X, _ = shop(2)
    X.iloc[1, 1:] = np.nan
    with pytest.warns(UserWarning, match="1 of 2 rows, first row 2, have no input"):
        assert fitted[0].predict_proba(X)[1] == pytest.approx(np.array([19, 20, 20]) / 59)


def test_a_pickle_and_a_saved_run_predict_the_same_and_hold_no_rows(fitted, tmp_path):
    classifier, _, _ = fitted
    X, y = shop(30, seed=1)
    pickled = pickle.dumps(classifier)
    np.testing.assert_array_equal(
        pickle.loads(pickled).predict_proba(X), classifier.predict_proba(X)
    )
    assert np.float64(shop()[0].label[5]).tobytes() not in pickled

    classifier.save(tmp_path)
    renamed = X.rename(columns={"label": "label-x", "weight, kg": "weight- kg"})
    assert mmprompt_jax.load(tmp_path).predict(renamed).labels == y.tolist()
    assert TrainingRows.load(RunFolder(tmp_path)).train_size == ROWS - 2
    assert [
        *tmp_path.glob("data-*"),
        *tmp_path.glob("logits/val*"),
        *tmp_path.glob("results*"),
    ] == []
    with pytest.raises(UserError, match="Give a new or empty folder"):
        classifier.save(tmp_path)


def test_the_model_gives_sets_from_its_out_of_fold_predictions(fitted):
    X, y = shop(30, seed=1)
    renamed = X.rename(columns={"label": "label-x", "weight, kg": "weight- kg"})
    sets = fitted[0].model_.predict(renamed, coverage=0.9).sets
    assert np.mean([labels == [label] for labels, label in zip(sets, y, strict=True)]) > 0.7


def test_a_clone_has_the_parameters_and_not_the_fit(fitted):
    assert clone(fitted[0]).get_params() == Classifier().get_params()
    with pytest.raises(NotFittedError):
        clone(fitted[0]).predict(shop()[0])
    with pytest.raises(ValueError, match="feature names should match"):
        fitted[0].predict(shop()[0].drop(columns="label"))


@pytest.fixture
def given_to_train(monkeypatch):
    """Returns the config and the frames with which a fit calls `train`, which is then stopped."""
    calls = []

    def train(config, workdir, resources, data):
        calls.append((config, {split: frame.cells for split, frame in data.items()}))
        raise Stopped

    def fit(estimator, *arguments, **options):
        with pytest.raises(KeyboardInterrupt):
            estimator.fit(*arguments, **options)
        return calls[-1]

    monkeypatch.setattr(job, "train", train)
    return fit


@pytest.mark.parametrize(
    ("parameters", "draws_val"),
    [
        ({}, False),
        ({"recipe": "recipes/lora"}, True),
        ({"settings": {"calibration.thresholds": True}}, True),
    ],
)
def test_rows_are_held_out_only_for_a_model_that_needs_them(parameters, draws_val, given_to_train):
    _, frames = given_to_train(Classifier(**parameters), *shop())
    assert len(frames["train"]["label"]) == ROWS
    assert ("val" not in frames) == draws_val
    assert "test" in frames


def test_weights_groups_and_the_seed_reach_the_run(given_to_train, capsys):
    X = pd.DataFrame({"weight": [1, 2, 3], "only here": ["a", "b", "a"]})
    regressor = Regressor(random_state=np.int64(7))
    for _ in range(2):
        config, frames = given_to_train(regressor, X, [5, 6, 7], [2, 0, 1], groups=list("ppq"))
    train, names = frames["train"], config.data.columns
    assert (config.seed, config.data.task) == (7, "regression")
    assert train[names.label] == [5, None, 7]
    assert train[names.weight] == [2, None, 1]
    assert train[names.group] == ["p", None, "q"]
    assert capsys.readouterr().err.count("table: weight, only here") == 1


def test_bad_input_is_a_value_error_that_names_its_cause():
    X, y = shop()
    with pytest.raises(ValueError, match="X has y as its column 'label'"):
        Regressor().fit(X, X.label)
    with pytest.raises(ValueError, match="no column to learn from"):
        Classifier().fit(X[["id"]], y)
    with pytest.raises(ValueError, match=r"Did you mean 'train\.epochs'"):
        Classifier(settings={"train.epoch": 1}).fit(X, y)
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        Classifier().fit(X, y[1:])


def test_a_bad_row_is_listed_once_by_its_number_in_x():
    X = pd.DataFrame({"vector": [None, "[1, 2", [1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]})
    with pytest.raises(ValueError, match=r"^Bad rows:\n  X, row 2: its vector is not .*\nMend"):
        Regressor().fit(X, range(5))


def test_importing_the_package_does_not_import_scikit_learn():
    program = "import sys, mmprompt_jax; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=tiny.ROOT).returncode == 0


@pytest.mark.slow
def test_a_regressor_in_a_searched_pipeline():
    X = np.random.default_rng(0).normal(size=(200, 3))
    y = 100 + 3 * X[:, 0] - X[:, 1]
    grid = {"regressor__kinds": [{"x0": "ignore"}, None]}
    search = GridSearchCV(make_pipeline(StandardScaler(), Regressor()), grid, cv=2).fit(X, y)
    assert search.best_params_ == {"regressor__kinds": None}
    assert search.best_score_ > 0.9


@pytest.mark.slow
def test_several_labels_and_an_export(tmp_path):
    X = np.random.default_rng(0).choice([-1, 1], (90, 2)) + np.linspace(0, 0.2, 90)[:, None]
    y = pd.DataFrame({"up": X[:, 0] > 0, "never": False, "left": X[:, 1] > 0})
    classifier = Classifier().fit(X, y)
    np.testing.assert_array_equal(classifier.predict(X), y.to_numpy(), strict=True)
    probabilities = classifier.predict_proba(X)
    assert not probabilities[:, 1].any()

    classifier.export(tmp_path / "export")
    exported = mmprompt_jax.load(tmp_path / "export").predict({"x0": X[:, 0], "x1": X[:, 1]})
    assert exported.classes == ("left", "up")
    np.testing.assert_allclose(exported.probabilities, probabilities[:, [2, 0]], atol=1e-5)


@pytest.mark.long
def test_folds_share_the_backbone_and_the_encoders_outputs(table, tmp_path, monkeypatch):
    frame = pd.read_csv(table / "train.csv")
    settings = {
        "backbone.text": str(TOWERS / "bert"),
        "backbone.image": str(TOWERS / "dinov2"),
        "data.image_size": 8,
        "data.max_text_length": 8,
        "data.cache_dir": str(tmp_path),
    }
    classifier = Classifier(settings=settings, folder=table)
    X, groups = frame.drop(columns="label"), np.arange(len(frame)) // 3
    classifier.fit(X, frame.label)
    # The images are all cached. Of the texts, some are new, some repeat and some are absent.
    new = X.assign(text=[[text, f"{text} cat", None][row % 3] for row, text in enumerate(X.text)])
    direct = classifier.model_.predict(new, folder=table).probabilities
    np.testing.assert_allclose(classifier.predict_proba(new), direct, atol=1e-5)
    forward = from_run.forward

    def only_the_head(params, batch, *arguments):
        assert "tower_outputs" in batch, "It was encoded again."
        return forward(params, batch, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(from_run, "forward", only_the_head)
        np.testing.assert_allclose(classifier.predict_proba(new), direct, atol=1e-5)
    assert not list(tmp_path.glob("outputs/contents-*"))
    cached = set(tmp_path.rglob("*.safetensors"))

    monkeypatch.setattr(backbones, "describe", lambda *_: pytest.fail("It was loaded again."))
    scores = cross_val_score(
        classifier, X, frame.label, cv=GroupKFold(2), groups=groups, params={"groups": groups}
    )
    assert scores.min() > 0.8
    assert cached and set(tmp_path.rglob("*.safetensors")) == cached


INAPPLICABLE_CHECKS = {
    "check_sample_weight_equivalence_on_dense_data": "Repeating a row changes the head's folds.",
    "check_methods_sample_order_invariance": "Its tolerance is finer than float32's rounding.",
}


@pytest.mark.slow
@estimator_checks.parametrize_with_checks(
    [Classifier(verbose=False), Regressor(verbose=False)],
    expected_failed_checks=lambda estimator: INAPPLICABLE_CHECKS,
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)
