"""Fits a Gaussian process by conjugate gradients, entirely on the server in $GEMMD_SERVER.

The matrix, the vectors and the coefficients stay there. One iteration is a prepared program, and
a call repeats it ten times and returns one number.
"""

import numpy as np

import gemmd

POINTS = 1500
NOISE = 0.1
ITERATIONS_PER_CALL = 10
MAX_CALLS = 50
TOLERANCE = 1e-10


def solve(gpu: gemmd.Client, matrix: gemmd.RemoteArray, b: gemmd.RemoteArray) -> gemmd.RemoteArray:
    """The x with `matrix @ x == b`, for a symmetric positive definite matrix."""
    x, residual, direction = gpu.zeros(b.shape), gpu.put(b), gpu.put(b)

    # One iteration. Each continues from where the last one left the three vectors.
    program = gpu.program()
    previous = program.matmul(residual, residual)
    image = program.matmul(matrix, direction)
    step = previous / (direction @ image)
    program.add(x, step * direction, out=x)
    program.subtract(residual, step * image, out=residual)
    error = program.matmul(residual, residual)
    program.add(residual, error / previous * direction, out=direction)
    iterate = program.prepare(error)

    norm = float(b @ b) ** 0.5
    for call in range(1, MAX_CALLS + 1):
        relative = iterate(repeat=ITERATIONS_PER_CALL) ** 0.5 / norm
        print(f"{call * ITERATIONS_PER_CALL:4} iterations: residual {relative:.1e}")
        if relative < TOLERANCE:
            return x
    raise ArithmeticError("the iteration did not converge")


def main() -> None:
    """Solves for the weights of noisy samples of a sine, and checks them with LAPACK."""
    generator = np.random.default_rng(0)
    points = generator.uniform(0, 20, POINTS)
    samples = np.sin(points) + generator.normal(0, NOISE, POINTS)
    covariance = np.exp(-0.5 * np.subtract.outer(points, points) ** 2) + NOISE**2 * np.eye(POINTS)

    with gemmd.connect() as gpu:
        weights = solve(gpu, gpu.put(covariance), gpu.put(samples)).numpy()

    np.testing.assert_allclose(weights, np.linalg.solve(covariance, samples), rtol=0, atol=1e-5)
    print(f"The {POINTS} weights agree with numpy.linalg.solve.")


if __name__ == "__main__":
    main()
