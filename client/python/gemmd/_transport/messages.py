"""Looking into the API's messages."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from google.protobuf.message import Message

from gemmd.v1 import matrix_pb2, program_pb2

# What each op answered, by its index in the program. Ops that return nothing may be missing.
Responses: TypeAlias = dict[int, Any]

_Part = TypeVar("_Part", bound=Message)


def find(message: Message, kind: type[_Part]) -> Iterator[_Part]:
    """Every message of that type in `message`, however deep it lies."""
    if isinstance(message, kind):
        yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if field.is_repeated else (value,):
                yield from find(child, kind)


def responses_of(results: Sequence[program_pb2.OpResult], ops: Iterable[int]) -> Responses:
    """`ops` has the index of the op for each of the results."""
    responses = {}
    for position, op in enumerate(ops):  # Indexing a repeated field is faster than iterating.
        result = results[position]
        responses[op] = getattr(result, result.WhichOneof("kind") or "")
    return responses


def split(response: program_pb2.ExecuteResponse, calls: int) -> list[program_pb2.ExecuteResponse]:
    """The response to each of the calls that `response` answers together. It uses that one up."""
    if calls == 1:
        return [response]
    packed = [(one, data) for one in find(response, matrix_pb2.Matrix) if (data := one.data)]
    parts = [program_pb2.ExecuteResponse() for _ in range(calls)]
    for index, part in enumerate(parts):
        for matrix, data in packed:
            size = len(data) // calls
            matrix.data = data[index * size : (index + 1) * size]
        part.CopyFrom(response)
    return parts


def field_header(number: int, size: int) -> bytes:
    """What precedes the `size` bytes of a length-delimited protobuf field, numbered below 16.

    Framing a payload by hand saves the two copies that protobuf would make of it.
    """
    header = bytearray((number << 3 | 2,))
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    header.append(size)
    return bytes(header)
