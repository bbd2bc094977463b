"""The client that the operators use, and its arrays as tensors."""

import threading
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import gemmd
from gemmd import _dtypes

CPU = torch.device("cpu")

_lock = threading.Lock()
_client: gemmd.Client | None = None


def use(client: gemmd.Client) -> None:
    """Sends the operators of every thread to `client` from now on."""
    global _client
    with _lock:
        _client = client


def current_client() -> gemmd.Client:
    global _client
    with _lock:
        if _client is None:
            _client = gemmd.connect()
        return _client


def numpy_type(dtype: torch.dtype) -> _dtypes.DType:
    return np.dtype(str(dtype).removeprefix("torch."))


def to_tensor(array: NDArray[Any] | np.generic, device: torch.device) -> torch.Tensor:
    """Shares the array's memory if `device` is the CPU."""
    array = np.asarray(array)
    if array.dtype == _dtypes.BF16:
        tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(array)
    return tensor if device == CPU else tensor.to(device)


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """A matrix with the last axis of `x`, also when it is empty."""
    return x.unsqueeze(0).flatten(0, -2)
