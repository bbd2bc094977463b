"""Clusters points by k-means on the server in $GEMMD_SERVER.

The points and the centres stay there. One iteration is a prepared program, written as it would be
for NumPy, and each call returns one number.
"""

from typing import Any

import numpy as np

import gemmd

POINTS = 5000
WIDTH = 16
CLUSTERS = 8
MAX_ITERATIONS = 100


def improve(points: Any, centres: Any) -> tuple[Any, Any]:
    """Each point's nearest centre, and the mean of each cluster. It takes arrays of any kind."""
    # A point's own length adds the same to all its distances, so it is left out.
    distances = (centres**2).sum(axis=1) - 2 * (points @ centres.T)
    labels = distances.argmin(axis=1)
    members = (labels[:, None] == np.arange(len(centres))).astype(points.dtype)
    counts = members.sum(axis=0)[:, None]
    return labels, np.where(counts > 0, members.T @ points / np.maximum(counts, 1), centres)


def cluster(gpu: gemmd.Client, points: gemmd.RemoteArray, centres: gemmd.RemoteArray) -> int:
    """Moves `centres` until no point changes its cluster, and returns the number of iterations."""
    labels = gpu.put(np.full(len(points), -1))

    program = gpu.program()
    nearest, means = improve(points, program.convert(centres))
    changes = (nearest != labels).sum()
    program.convert(nearest, out=labels)
    program.convert(means, out=centres)
    iterate = program.prepare(changes)

    for iteration in range(1, MAX_ITERATIONS + 1):
        changed = iterate()
        print(f"Iteration {iteration:2}: {changed} points changed cluster")
        if not changed:
            return iteration
    raise ArithmeticError("the clusters did not settle")


def main() -> None:
    """Clusters noisy copies of a few points, and checks the centres with NumPy."""
    generator = np.random.default_rng(0)
    sources = generator.normal(0, 2, (CLUSTERS, WIDTH))
    points = generator.choice(sources, POINTS) + generator.normal(0, 1, (POINTS, WIDTH))
    expected = points[:CLUSTERS]

    with gemmd.connect() as gpu:
        centres = gpu.put(expected)
        iterations = cluster(gpu, gpu.put(points), centres)
        found = centres.numpy()

    for _ in range(iterations):
        distances = np.linalg.norm(points[:, None] - expected, axis=2)
        expected = np.array([points[distances.argmin(1) == k].mean(0) for k in range(CLUSTERS)])
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-9)
    print(f"The {CLUSTERS} centres agree with NumPy's.")


if __name__ == "__main__":
    main()
