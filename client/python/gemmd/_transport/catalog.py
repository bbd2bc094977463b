"""Publishing, deleting and listing buffers, over all replicas.

Two copies of a writable name would drift apart, each with some of the writes. So such a name is
made only while every replica answers, and is not given out while two of them have it.
"""

import contextlib
import hashlib
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import grpc

from gemmd._errors import Error, NotFoundError, UnavailableError, make_error
from gemmd._transport.connection import Connection
from gemmd._transport.router import Needs
from gemmd._transport.session import Session
from gemmd.v1 import buffer_pb2, matrix_pb2, service_pb2

_USAGE = ("buffers", "resident_bytes", "shared_bytes", "queued_requests", "queued_bytes")


class Copy(NamedTuple):
    """What has a name on one replica."""

    connection: Connection
    buffer: buffer_pb2.Buffer


def publish(session: Session, request: buffer_pb2.PublishBuffersRequest) -> None:
    """A name that another replica had is deleted there, or clients would disagree on its value."""
    router = session.router
    needs = Needs(request.buffers[0].id if request.buffers else "")
    holder = router.choose(needs)
    names = [publication.name for publication in request.buffers]
    instance = needs.buffer_id.partition("-")[0]
    writable = {one.name: one.id for one in request.buffers if one.writable}
    sealed = [name for name in names if name not in writable]
    before = [*_copies(session, sealed), *_all_copies(session, writable)]
    session.call(request, buffer_pb2.PublishBuffersResponse, needs)
    for name in names:
        router.remember(name, holder)
    for copy in before:
        if not copy.buffer.id.startswith(instance):
            _discard(session, copy)
    # Of clients that raced to publish on different replicas, at least one sees the other here.
    rivals = list(_copies(session, writable))
    for copy in rivals:
        name, buffer_id = copy.buffer.name, copy.buffer.id
        if any(other.name == name and other.id > buffer_id for _, other in rivals):
            _discard(session, copy)


def publish_if_absent(session: Session, buffer_ids: dict[str, str]) -> list[buffer_pb2.Buffer]:
    """Gives buffers of one replica writable names, and returns what has each name afterwards."""
    request = buffer_pb2.PublishBuffersRequest()
    for name, buffer_id in buffer_ids.items():
        request.buffers.add(id=buffer_id, name=name, writable=True, if_absent=True)
    needs = Needs(request.buffers[0].id)
    return list(session.call(request, buffer_pb2.PublishBuffersResponse, needs).buffers)


def sole_copy(session: Session, name: str, everywhere: bool = False) -> Copy | None:
    """Raises if there are two. With `everywhere`, also if a silent replica may have it."""
    router = session.router
    if everywhere and router.only is None and session.fleet.may_be_several:
        copies = _all_copies(session, [name])
    elif router.has_choice:
        copies = list(_copies(session, [name]))
    else:
        copies = _copies_on(session, router.replicas(), [name])
    if len(copies) > 1:
        places = " and ".join(copy.connection.endpoint.name for copy in copies)
        message = f"{name!r} is writable, but {places} each have their own; delete or replace it"
        raise make_error(grpc.StatusCode.FAILED_PRECONDITION, message)
    for copy in copies:
        router.settle(name, copy.connection)
    return copies[0] if copies else None


def place_for(session: Session, name: str) -> Connection:
    """The replica on which every client would make a new name, so that they meet there."""
    replicas = session.router.replicas()
    if len(replicas) == 1:
        return replicas[0]

    def rank(connection: Connection) -> bytes:
        info = connection.endpoint.call(
            service_pb2.GetServerInfoRequest(), service_pb2.GetServerInfoResponse, session.timeout
        )
        return hashlib.sha256(f"{info.instance_id} {name}".encode()).digest()

    return max(replicas, key=rank)


def delete(session: Session, reference: matrix_pb2.BufferRef) -> None:
    copies = list(_copies(session, [reference.name] if reference.name else []))
    for connection in [x.connection for x in copies] or [
        session.router.choose(Needs(reference.id))
    ]:
        _delete(session, connection, reference)


def buffers(session: Session, name_prefix: str) -> list[buffer_pb2.Buffer]:
    found: dict[tuple[bool, str], buffer_pb2.Buffer] = {}
    for connection in session.router.replicas():
        request = buffer_pb2.ListBuffersRequest(name_prefix=name_prefix)
        while True:
            page = connection.endpoint.call(
                request, buffer_pb2.ListBuffersResponse, session.timeout
            )
            for one in page.buffers:
                found.setdefault((one.preloaded, one.name if one.preloaded else one.id), one)
            if not page.next_page_token:
                break
            request.page_token = page.next_page_token
    return sorted(found.values(), key=lambda one: one.preloaded)


def tenants(session: Session) -> service_pb2.ListTenantsResponse:
    total = service_pb2.ListTenantsResponse()
    usage: dict[str, service_pb2.TenantUsage] = {}
    for connection in session.router.replicas():
        reply = connection.endpoint.call(
            service_pb2.ListTenantsRequest(), service_pb2.ListTenantsResponse, session.timeout
        )
        total.preloaded_buffers += reply.preloaded_buffers
        total.preloaded_bytes += reply.preloaded_bytes
        for tenant in reply.tenants:
            sums = usage.setdefault(tenant.name, service_pb2.TenantUsage(name=tenant.name))
            for field in _USAGE:
                setattr(sums, field, getattr(sums, field) + getattr(tenant, field))
    total.tenants.extend(usage[name] for name in sorted(usage))
    return total


def _copies(session: Session, names: Iterable[str]) -> Iterator[Copy]:
    """What has the names on the replicas that answer. With one replica, nothing is looked up."""
    if session.router.has_choice:
        for name in names:
            for connection in session.router.replicas():
                if found := session.router.look_up(connection, name, session.timeout):
                    yield Copy(connection, found)


def _all_copies(session: Session, names: Collection[str]) -> list[Copy]:
    """Like `_copies`, but every replica that is running must answer."""
    if not names or session.router.only or not session.fleet.may_be_several:
        return []
    try:
        return _copies_on(session, session.fleet.all_replicas(), names)
    except UnavailableError as error:
        error.args = (f"{error}, and may hold another copy of {next(iter(names))!r}",)
        raise


def _copies_on(session: Session, replicas: list[Connection], names: Iterable[str]) -> list[Copy]:
    copies = []
    for name, connection in itertools.product(names, replicas):
        request = buffer_pb2.GetBufferRequest(buffer=matrix_pb2.BufferRef(name=name))
        with contextlib.suppress(NotFoundError):
            reply = connection.endpoint.call(request, buffer_pb2.GetBufferResponse, session.timeout)
            copies.append(Copy(connection, reply.buffer))
    return copies


def _discard(session: Session, copy: Copy) -> None:
    with contextlib.suppress(Error):  # It has gone already, or its replica has.
        _delete(session, copy.connection, matrix_pb2.BufferRef(id=copy.buffer.id))


def _delete(session: Session, connection: Connection, reference: matrix_pb2.BufferRef) -> None:
    """Tried once: a repeat could delete a newer buffer of the same name."""
    request = buffer_pb2.DeleteBufferRequest(buffer=reference)
    connection.endpoint.call_once(request, buffer_pb2.DeleteBufferResponse, session.timeout)
