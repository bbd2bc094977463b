"""Prints, as JSON, the public names of whichever `gemmd` is importable, with their parameters."""

import inspect
import json
from collections.abc import Iterator

import gemmd
import gemmd.dask
import gemmd.torch

Parameters = list[dict[str, object]]


def parameters_of(value: object) -> Parameters:
    """Empty for what is not a function or a class that is written in Python."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        {
            "name": each.name,
            "by_position": each.kind <= each.POSITIONAL_OR_KEYWORD,
            "required": each.default is each.empty,
        }
        for each in parameters
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def public_names() -> Iterator[tuple[str, Parameters]]:
    """Classes come without their constructors, most of which only the package calls."""
    for module in (gemmd, gemmd.dask, gemmd.torch):
        for name in module.__all__:
            value = getattr(module, name)
            path = f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                yield path, parameters_of(value)
                continue
            yield path, []
            for member_name, member in inspect.getmembers(value):
                if not member_name.startswith("_"):
                    yield f"{path}.{member_name}", parameters_of(member)


if __name__ == "__main__":
    print(json.dumps(dict(public_names())))
