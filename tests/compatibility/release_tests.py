"""A pytest plugin for the release's Python tests, which leaves out those that cannot carry over."""

import importlib.util
import os
import sys
from pathlib import Path
from unittest import mock

import pytest

import gemmd

# With the release's own client.
OF_ITS_TIME = {"test_info": "It expects the server to have the client's version."}

# With today's client. Each uses a private name, which is no part of the promise.
PRIVATE = {
    "test_a_product_that_fits_is_still_shared_among_the_servers": "gemmd._tiling",
    "test_a_long_transfer_shows_a_bar_on_a_terminal": "gemmd._transfer",
    "test_operators_pass_opcheck": "a layer's _weights",
    "test_a_dns_name_stands_for_its_addresses_as_they_change": "gemmd._fleet",
    "test_a_client_certificate_names_the_tenant_and_is_reloaded": "gemmd._fleet",
    "test_a_token_file_is_read_however_it_was_saved_and_again_later": "gemmd._fleet",
}

# With today's client too. Each expects an error for something that works now.
LIFTED_LIMITS = {
    "test_bad_arguments_are_named[a4-b4-settings4-TypeError-cannot hold a bool]",
    "test_what_a_window_cannot_express_is_refused[shape0-index0-step of 1]",
    "test_what_a_window_cannot_express_is_refused[shape2-index2-only integers]",
    "test_what_a_window_cannot_express_is_refused[shape4-0-last two axes]",
}

OLD_CLIENT = Path(gemmd.__file__).is_relative_to(os.environ["GEMMD_RELEASE"])


def pytest_configure() -> None:
    if importlib.util.find_spec("gemmd._tiling") is None:
        sys.modules["gemmd._tiling"] = mock.Mock()  # So that the rest of test_dask.py can run.


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Function]) -> None:
    names = set(OF_ITS_TIME) if OLD_CLIENT else {*PRIVATE, *LIFTED_LIMITS}
    left_out = [item for item in items if names & {item.originalname, item.name}]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
