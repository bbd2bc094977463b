"""Each example checks its own answers, and fails if they are wrong."""

import pytest

from servers import ROOT


@pytest.mark.parametrize(
    "name",
    [
        "conjugate_gradient",
        pytest.param("offload_model", marks=pytest.mark.network),
        pytest.param("semantic_search", marks=pytest.mark.network),
    ],
)
def test_example(run_python, name):
    assert "agree" in run_python(ROOT / f"examples/python/{name}.py")
