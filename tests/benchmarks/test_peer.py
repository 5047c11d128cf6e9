import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression

from benchmarks import peer


@pytest.mark.parametrize("labels", [[0, 3], [0, 1, 3], [[1, 0, 0, 0], [0, 1, 0, 1], [1, 1, 0, 0]]])
def test_the_peers_weights_give_scikit_learns_probabilities(labels):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 3)), rng.permutation(np.concatenate([labels] * 15))[:30]
    weights, biases = next(peer.regressions(x, y, classes=4))
    model = LogisticRegression(C=peer.STRENGTHS[0])
    if y.ndim == 1:
        found, expected = special.softmax(x @ weights + biases, 1), np.zeros((30, 4))
        expected[:, labels] = model.fit(x, y).predict_proba(x)
    else:
        found, expected = special.expit(x @ weights + biases), np.zeros((30, 4))
        for column in (0, 1, 3):
            expected[:, column] = model.fit(x, y[:, column]).predict_proba(x)[:, 1]
    np.testing.assert_allclose(found, expected, atol=1e-4)
