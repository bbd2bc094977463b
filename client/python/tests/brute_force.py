"""What a search should find, by NumPy in float64."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

METRICS = ["dot", "cosine", "l2"]


def assert_best(hits, rows, queries, k, metric, mask=True):
    """Rows whose scores differ only by rounding may come in either order."""
    scores, indices = hits
    assert scores.shape == indices.shape == (*queries.shape[:-1], k)
    assert indices.dtype == np.int64
    x, q = rows.astype(float), queries.astype(float)[..., None, :]
    if metric == "l2":
        merits, sign = -np.linalg.norm(q - x, axis=-1), -1
    else:
        lengths = np.linalg.norm(q, axis=-1) * np.linalg.norm(x, axis=-1)
        divisor = np.where(lengths, lengths, 1) if metric == "cosine" else 1
        merits, sign = (q * x).sum(-1) / divisor, 1
    tolerance = {"rtol": 1e-5, "atol": 1e-5 * np.abs(merits).max(initial=0)}
    padding = np.full(scores.shape, -np.inf)  # The index -1 lands in it.
    merits = np.concatenate([np.where(mask, merits, -np.inf), padding], -1)
    best = -np.sort(-merits)[..., :k]
    assert_allclose(sign * scores, best, **tolerance)
    assert_allclose(np.take_along_axis(merits, indices, -1), best, **tolerance)
    assert_array_equal(indices == -1, best == -np.inf)
    for found in np.atleast_2d(indices):
        assert len(set(found[found >= 0])) == (found >= 0).sum()
