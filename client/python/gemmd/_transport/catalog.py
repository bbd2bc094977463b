"""Publishing, deleting and listing buffers, over all replicas."""

import contextlib
from collections.abc import Iterable, Iterator

from gemmd._errors import Error
from gemmd._transport.connection import Connection
from gemmd._transport.router import Needs
from gemmd._transport.session import Session
from gemmd.v1 import buffer_pb2, matrix_pb2, service_pb2

_USAGE = ("buffers", "resident_bytes", "shared_bytes", "queued_requests", "queued_bytes")


def publish(session: Session, request: buffer_pb2.PublishBuffersRequest) -> None:
    """A name that another replica had is deleted there, or clients would disagree on its value."""
    router = session.router
    needs = Needs(request.buffers[0].id if request.buffers else "")
    holder = router.choose(needs)
    names = [publication.name for publication in request.buffers]
    instance = needs.buffer_id.partition("-")[0]
    replaced = [copy for copy in _copies(session, names) if not copy[1].startswith(instance)]
    session.call(request, buffer_pb2.PublishBuffersResponse, needs)
    for name in names:
        router.remember(name, holder)
    for connection, buffer_id in replaced:
        with contextlib.suppress(Error):  # It has gone already, or its replica has.
            _delete(session, connection, matrix_pb2.BufferRef(id=buffer_id))


def delete(session: Session, reference: matrix_pb2.BufferRef) -> None:
    copies = list(_copies(session, [reference.name] if reference.name else []))
    for connection in [copy[0] for copy in copies] or [session.router.choose(Needs(reference.id))]:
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


def _copies(session: Session, names: Iterable[str]) -> Iterator[tuple[Connection, str]]:
    """The replicas and ids of what has the names. Nothing is looked up if there is one replica."""
    if session.router.has_choice:
        for name in names:
            for connection in session.router.replicas():
                if found := session.router.look_up(connection, name, session.timeout):
                    yield connection, found.id


def _delete(session: Session, connection: Connection, reference: matrix_pb2.BufferRef) -> None:
    """Tried once: a repeat could delete a newer buffer of the same name."""
    request = buffer_pb2.DeleteBufferRequest(buffer=reference)
    connection.endpoint.call_once(request, buffer_pb2.DeleteBufferResponse, session.timeout)
