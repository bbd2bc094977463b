"""Each example checks its own answers, and fails if they are wrong."""

import pytest

from servers import ROOT

TESTED_WITH_PYTORCH = {"embed_and_search", "generate_text"}


def examples():
    for file in sorted((ROOT / "examples/python").glob("*.py")):
        text = file.read_text()
        if "__main__" in text and file.stem not in TESTED_WITH_PYTORCH:
            downloads = "from embedding import" in text
            yield pytest.param(file, id=file.stem, marks=[pytest.mark.network] * downloads)


@pytest.mark.parametrize("file", list(examples()))
def test_example(run_python, file):
    assert "agree" in run_python(file)
