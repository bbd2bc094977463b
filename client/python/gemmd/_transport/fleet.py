"""Which replicas there are, and which of them answer."""

import atexit
import dataclasses
import itertools
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterable

import grpc

from gemmd._errors import DeadlineExceededError, Error, UnavailableError, make_error
from gemmd._transport.addresses import Addresses, Target
from gemmd._transport.connection import Connection
from gemmd._transport.credentials import Credentials
from gemmd._transport.endpoint import Endpoint
from gemmd._transport.pending import Pending
from gemmd._transport.retries import Retries, is_transient
from gemmd._transport.workers import Workers
from gemmd.v1 import service_pb2

_PROBE_SECONDS = 1.0
# The pauses between surveys double from the first to the second, anew after each failure.
_SURVEY_PAUSES = (0.1, 5.0)
_FORGET_SECONDS = 60.0
_FINISHERS = 8
_LIMITS = (
    "max_message_bytes",
    "max_queued_bytes",
    "max_ops",
    "max_list_entries",
    "max_tenant_programs",
)

_IMPORTED_BY = os.getpid()
_open_fleets: set["Fleet"] = set()


@dataclasses.dataclass(eq=False)
class _Door:
    """An address. The server instance behind it can change, by a restart or through a balancer."""

    endpoint: Endpoint
    connection: Connection | None = None  # Once it has answered.
    instance: str = ""
    listed: bool = False  # Whether the user's addresses lead to it.
    up: bool = False
    error: Error | None = None
    answered_at: float = 0.0


class Fleet:
    """A connection to each replica, and a thread that keeps track of them. Thread-safe.

    It stays open until `close`, or until the interpreter exits.

    Attributes:
        several: Whether calls have ever had more than one way to go.
        limits: The lowest of any replica's, for those that a client looks at.
        tenant: The caller's, as of the latest answer.
        futures: Those that are in flight.
        finishers: Run the parts of futures that block, so that the streams keep moving.
    """

    def __init__(
        self,
        addresses: Addresses,
        credentials: Credentials,
        connect_timeout: float,
        connect: Callable[[Endpoint, service_pb2.Limits], Connection],
    ) -> None:
        self.address = addresses.text
        self.several = False
        self.limits = service_pb2.Limits()
        self.tenant = ""
        self.futures = Pending()
        self.finishers = Workers(_FINISHERS, "gemmd-finish")
        self._addresses = addresses
        self._credentials = credentials
        self._connect_timeout = connect_timeout
        self._connect = connect
        self._turn = itertools.count(random.randrange(1 << 30))
        self._choices: tuple[Connection, ...] = ()

        self._probing = threading.RLock()  # Held while waiting for answers.
        self._lock = threading.Lock()  # Guards changes to `_doors`, their `up`, and `_choices`.
        self._doors: dict[str, _Door] = {}
        self._holders: dict[str, _Door] = {}  # By instance id, as the next.
        self._untried_addresses: dict[str, str] = {}
        self._wake = threading.Event()
        self._closing = threading.Lock()
        self._closed = False
        try:
            self._first_contact()
        except BaseException:
            self._close_doors()
            raise
        threading.Thread(target=self._watch, name="gemmd-fleet", daemon=True).start()
        _open_fleets.add(self)

    @property
    def may_be_several(self) -> bool:
        """Whether there can be another replica, even one that has never answered."""
        return self.several or not self._addresses.is_one_address

    def pick(self) -> Connection:
        """Each replica that answers in turn, or each of the others if none does."""
        choices = self._choices
        return choices[next(self._turn) % len(choices)]

    def holder(self, buffer_id: str) -> Connection:
        """The replica that made a buffer. If that is unknown, another, which will say so."""
        instance = buffer_id.partition("-")[0]
        if instance not in self._holders and self.several:
            self._survey(_PROBE_SECONDS)
        return self._way_to(instance) or self.pick()

    def steady(self, connection: Connection) -> Connection:
        """A way to the instance behind `connection` that no balancer will lead elsewhere."""
        door = self._doors.get(connection.endpoint.address)
        if door is None:
            return connection
        way = self._way_to(door.instance)
        if way and not self.is_up(way):
            self._probe([door], _PROBE_SECONDS)
            way = self._way_to(door.instance)
        return way if way and self.is_up(way) else connection

    def replicas(self) -> list[Connection]:
        """One connection for each instance that answers, or else any one, in a stable order."""
        for connection in self._choices:
            self.steady(connection)
        ways = {
            door.connection
            for instance, door in self._holders.copy().items()
            if door.connection and door.up and door.instance == instance
        }
        return sorted(ways, key=lambda way: way.endpoint.address) or [self.pick()]

    def all_replicas(self) -> list[Connection]:
        """Like `replicas`, but asks them all now, and raises if one may be running in silence."""
        with self._probing:
            self._survey(self._connect_timeout)
            for door in self._doors.values():
                if door.listed and isinstance(door.error, DeadlineExceededError):
                    message = f"gemmd at {door.endpoint.name} does not answer"
                    raise make_error(grpc.StatusCode.UNAVAILABLE, message)
        return self.replicas()

    def is_up(self, connection: Connection) -> bool:
        door = self._doors.get(connection.endpoint.address)
        return door is not None and door.up

    def ask_again(self, connection: Connection, patience: float) -> bool:
        """Whether a replica that is taken for lost answers after all, given time."""
        door = self._doors.get(connection.endpoint.address)
        if door:
            self._probe([door], min(self._connect_timeout, patience))
        return self.is_up(connection)

    def report_lost(self, connection: Connection) -> None:
        """Passes a replica over until it answers again."""
        with self._lock:
            door = self._doors.get(connection.endpoint.address)
            if door and door.up:
                door.up = False
                self._update_choices()
                self._wake.set()

    def close(self, wait: bool = True) -> None:
        """Waits for the futures or else fails them, deletes the unnamed buffers and disconnects."""
        if self.pick().endpoint.inherited:
            return
        if wait:
            self.futures.wait()
        with self._probing:
            self._closed = True
            self._wake.set()
        with self._closing:
            self._close_doors()
        self.futures.close()
        self.finishers.close()
        _open_fleets.discard(self)

    def _first_contact(self) -> None:
        if os.getpid() != _IMPORTED_BY:
            self._door_at(self._addresses.resolve()[0]).endpoint.check_grpc_survived_fork()
        end = time.monotonic() + self._connect_timeout
        retries = Retries(self._connect_timeout)
        # A silent replica delays the start only briefly, unless no other answers.
        self._survey(min(_PROBE_SECONDS, self._connect_timeout))
        while not self._choices:
            errors = [door.error for door in self._doors.values() if door.error]
            for error in errors:
                if not is_transient(error) and not isinstance(error, DeadlineExceededError):
                    raise error
            if not retries.allow(errors[0]):
                raise make_error(grpc.StatusCode.UNAVAILABLE, self._why_nobody_answered())
            retries.wait()
            self._survey(end - time.monotonic())

    def _why_nobody_answered(self) -> str:
        return "; ".join(
            f"gemmd at {door.endpoint.name} did not answer within {self._connect_timeout:g} s"
            if isinstance(door.error, DeadlineExceededError)
            else str(door.error)
            for door in self._doors.values()
        )

    def _watch(self) -> None:
        pause = min(_PROBE_SECONDS, _SURVEY_PAUSES[1])
        while True:
            fixed = self._addresses.is_one_address and not self._credentials.has_files
            settled = fixed and not self.several and self.is_up(self._choices[0])
            if self._misses_a_replica():
                pause = min(pause, _PROBE_SECONDS)
            woken = self._wake.wait(None if settled else pause)
            self._wake.clear()
            pause = _SURVEY_PAUSES[0] if woken else min(2 * pause, _SURVEY_PAUSES[1])
            with self._probing:
                if self._closed:
                    return
                if self._credentials.reload():
                    for door in self._doors.values():
                        door.endpoint.redial()
                self._survey(_PROBE_SECONDS)
                gone = self._take_gone()
            for door in gone:
                _close(door)

    def _misses_a_replica(self) -> bool:
        with self._lock:
            return any(one.listed and one.connection and not one.up for one in self._doors.values())

    def _survey(self, timeout: float) -> None:
        with self._probing:
            if self._closed:
                return
            listed = [self._door_at(target) for target in self._addresses.resolve()]
            for door in self._doors.values():
                door.listed = door in listed
            self._probe(self._doors.values(), timeout)

    def _probe(self, doors: Iterable[_Door], timeout: float) -> None:
        with self._probing:
            if self._closed:
                return
            question = service_pb2.GetServerInfoRequest(), service_pb2.GetServerInfoResponse
            for door, answer in [(door, door.endpoint.start(*question, timeout)) for door in doors]:
                self._note(door, answer())

    def _note(self, door: _Door, answer: service_pb2.GetServerInfoResponse | Error) -> None:
        door.error = answer if isinstance(answer, Error) else None
        if not isinstance(answer, Error):
            door.connection = door.connection or self._connect(door.endpoint, answer.limits)
            door.instance, self.tenant = answer.instance_id, answer.tenant
            door.answered_at = time.monotonic()
            self.limits = _lowest(self.limits if self._holders else answer.limits, answer.limits)
            if door.instance not in self._holders:
                if answer.direct_address not in ("", door.endpoint.address):
                    self._untried_addresses[door.instance] = answer.direct_address
                    self.several = True
                self._holders[door.instance] = door
        elif isinstance(answer, UnavailableError) and not answer._lost:
            door.endpoint.redial()  # Or gRPC would go on trying by itself, for ever.
        with self._lock:
            door.up = door.error is None
            self._update_choices()

    def _update_choices(self) -> None:
        listed = [door for door in self._doors.values() if door.listed and door.connection]
        up = {door.instance: door for door in reversed(listed) if door.up}
        self.several |= len(up) > 1
        choices = tuple(door.connection for door in up.values() or listed if door.connection)
        self._choices = choices or self._choices

    def _way_to(self, instance: str) -> Connection | None:
        """At its direct address, if it has one that can be reached from here."""
        if instance in self._untried_addresses:
            self._try_direct_address(instance)
        door = self._holders.get(instance)
        return door.connection if door else None

    def _try_direct_address(self, instance: str) -> None:
        self.pick().endpoint.check_usable()
        with self._probing:
            if instance not in self._untried_addresses or self._closed:
                return
            authority = self._holders[instance].endpoint.authority
            door = self._door_at(Target(self._untried_addresses[instance], authority))
            self._probe([door], _PROBE_SECONDS)
            if door.instance == instance:
                self._holders[instance] = door
            del self._untried_addresses[instance]

    def _door_at(self, target: Target) -> _Door:
        with self._lock:
            if target.address not in self._doors:
                self._doors[target.address] = _Door(Endpoint(target, self._credentials))
            return self._doors[target.address]

    def _take_gone(self) -> list[_Door]:
        """Forgets the addresses that are no longer listed, and have long been silent."""
        horizon = time.monotonic() - _FORGET_SECONDS
        with self._lock:
            gone = [
                door
                for door in self._doors.values()
                if not door.listed
                and door.answered_at < horizon
                and door.connection not in self._choices
            ]
            for door in gone:
                del self._doors[door.endpoint.address]
        for instance, door in self._holders.copy().items():
            if door in gone:
                del self._holders[instance]
                self._untried_addresses.pop(instance, None)
        return gone

    def _close_doors(self) -> None:
        for door in self._doors.values():
            _close(door)


def _lowest(*limits: service_pb2.Limits) -> service_pb2.Limits:
    return service_pb2.Limits(**{name: min(getattr(x, name) for x in limits) for name in _LIMITS})


def _close(door: _Door) -> None:
    (door.connection or door.endpoint).close()


@atexit.register  # Now, so that the handlers that a program registers later run before this one.
def _close_at_exit() -> None:
    # An interactive session remembers its last exception, however long ago that was.
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for fleet in _open_fleets.copy():
        fleet.close(wait=not interrupted or hasattr(sys, "ps1"))
