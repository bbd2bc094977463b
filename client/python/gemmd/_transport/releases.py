"""What a server of release 0.1.0 must not be sent.

It ignores the fields that it does not know, so it would compute on a whole matrix in place of a
view, and seal what was to stay writable. It refuses unknown ops and types, but cannot say why.
"""

import re

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from gemmd._errors import Error, make_error
from gemmd.v1 import matrix_pb2, program_pb2, service_pb2

_NEW_FIELDS = {
    "gemmd.v1.Matrix.view": "this view of an array",
    "gemmd.v1.Output.view": "this view of an array",
    "gemmd.v1.Publication.writable": "a writable name",
    "gemmd.v1.Publication.if_absent": "a shared table",
    **{
        field.full_name: f"the op {field.name}"
        for field in program_pb2.Op.DESCRIPTOR.fields
        if field.number > program_pb2.Op.GEMM_GROUPED_FIELD_NUMBER
    },
}
_LAST_OLD_VALUES = {
    "gemmd.v1.DataType": matrix_pb2.DATA_TYPE_C128,
    "gemmd.v1.Function": program_pb2.FUNCTION_SILU,
}
# These carry no matrix and no publication, or are themselves unknown to the old release.
_SAFE_METHODS = {
    *("GetServerInfo", "GetBuffer", "ReadBuffer", "WriteBuffer", "RenewBuffers", "DeleteBuffer"),
    *("DeleteBuffers", "PrepareProgram", "RunProgram"),
}

# By the name of each RPC that needs a look.
REQUEST_TYPES = {
    method.name: GetMessageClass(method.input_type)
    for method in service_pb2.DESCRIPTOR.services_by_name["GemmService"].methods
    if method.name not in _SAFE_METHODS
}


def is_old(version: str) -> bool:
    return [int(number) for number in re.findall(r"\d+", version)[:2]] < [0, 2]


def novelty_in(method: str, request: bytes) -> str:
    """Names something in the request that the old release lacks, or is empty."""
    return _novelty_in(REQUEST_TYPES[method].FromString(request))


def too_old(novelty: str, server: str) -> Error:
    message = f"{novelty} needs a server of release 0.2.0 or later at {server}"
    return make_error(grpc.StatusCode.UNIMPLEMENTED, message)


def _novelty_in(message: Message) -> str:
    for field, value in message.ListFields():
        if field.full_name in _NEW_FIELDS:
            return _NEW_FIELDS[field.full_name]
        for one in value if field.is_repeated else (value,):
            if field.message_type and (novelty := _novelty_in(one)):
                return novelty
            if (enum := field.enum_type) and one > _LAST_OLD_VALUES.get(enum.full_name, one):
                return str(enum.values_by_number[one].name)
    return ""
