"""The calls and the local ops that compute some nodes."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import gemmd
from gemmd._graph.host import as_numpy
from gemmd.torch import _report
from gemmd.torch._lowering.emitter import Emitter
from gemmd.torch._lowering.fusion import fused
from gemmd.torch._lowering.nodes import LEAVES, Node, in_order, known, users_of
from gemmd.torch._lowering.store import Store
from gemmd.torch._lowering.views import Expand, Permute, Reshape
from gemmd.torch._tensors import CPU, to_tensor

_CHECKS = (torch.ops.aten._assert_async.default, torch.ops.aten._assert_async.msg)


@dataclasses.dataclass(frozen=True)
class _Call:
    program: gemmd.PreparedProgram
    inputs: list[Node]
    outputs: list[Node]


class Plan:
    """Computes `wanted` in as few calls as the local ops between them allow.

    Args:
        wanted: The values that `run` returns.
        effects: Local ops to run in any case.
        updates: By resident leaf, what it is to hold afterwards.

    Attributes:
        local: How many times each op runs in this process, other than checks.
    """

    def __init__(
        self, wanted: Sequence[Node], effects: Sequence[Node], updates: Mapping[Node, Node]
    ) -> None:
        roots = fused([*effects, *wanted, *updates.values()])
        self.wanted = roots[len(effects) : len(effects) + len(wanted)]
        self._updates = dict(zip(updates, roots[len(effects) + len(wanted) :], strict=True))
        self._order = in_order(roots)  # It also keeps the constants on the server.
        self._users = users_of(self._order, roots)
        self._turns = _turns(self._order)
        self._schedule: list[_Call | Node] = []
        self._steps: collections.Counter[str] = collections.Counter()
        operators = (one.settings["call"].operator for one in self._order if one.op == "local")
        self.local = collections.Counter(str(one) for one in operators if one not in _CHECKS)

    def prepare(self, store: Store) -> None:
        by_turn = collections.defaultdict(list)
        for node in self._order:
            by_turn[self._turns[node]].append(node)
        leaving = [_whole(one) for one in self.wanted]
        for node in self._order:
            if not node.view:
                turn = self._turns[node]
                leaving += [_whole(one) for one in node.operands if self._turns[one] != turn]
        for turn in sorted(by_turn.keys() | ({1} if self._updates else set())):
            if turn % 2:
                outputs = [one for one in dict.fromkeys(leaving) if self._turns[one] == turn]
                self._schedule.append(self._call(store, turn, by_turn[turn], outputs))
            else:
                self._schedule += [node for node in by_turn[turn] if node.op == "local"]

    def run(self, inputs: dict[Node, Tensor]) -> list[Tensor]:
        """The results may share memory with each other, with inputs and with constants."""
        values: dict[Node, Any] = inputs
        get = functools.partial(_tensor_of, values)
        for entry in self._schedule:
            if isinstance(entry, Node):
                with torch.no_grad(), torch.autocast("cpu", enabled=False):
                    values[entry] = entry.settings["call"].results(*map(get, entry.args))
                continue
            arrays = entry.program(*[as_numpy(get(node)) for node in entry.inputs])
            arrays = (arrays,) if len(entry.outputs) == 1 else arrays or ()
            for node, array in zip(entry.outputs, arrays, strict=True):
                values[node] = to_tensor(array, CPU)
        for report in _report.active():
            report.calls += sum(isinstance(entry, _Call) for entry in self._schedule)
            report.steps += self._steps
            report.local += self.local
        return [get(node) for node in self.wanted]

    def _call(self, store: Store, turn: int, nodes: list[Node], outputs: list[Node]) -> _Call:
        emitter = Emitter(store)
        steps = [node for node in nodes if not node.view and node.op not in LEAVES]
        read = [*(one for node in steps for one in node.operands), *self._updates.values()]
        earlier = (_whole(one) for one in read if self._turns[one] < turn and not known(one))
        inputs = list(dict.fromkeys(earlier))
        for node in inputs:
            emitter.add_input(node)
        in_place = self._in_place()
        for node in steps:
            emitter.add_step(node, in_place.get(node))

        def apart(node: Node) -> object:
            """Its value in memory that no update writes."""
            shared = node.base.op == "resident" or node.base in in_place
            return emitter.copy(emitter.value(node)) if shared else emitter.value(node)

        # Only the part that is wanted comes down.
        values = [emitter.copy(emitter.value(x)) if x.view else apart(x) for x in outputs]
        copies = [
            (apart(new), leaf.settings["find"]())
            for leaf, new in self._updates.items()
            if in_place.get(new) is not leaf.settings["find"]()
        ]
        for value, array in copies:
            emitter.copy(value, out=array)
        self._steps += emitter.steps
        for report in _report.active():
            report.prepared += 1
        return _Call(emitter.program.prepare(*values), inputs, outputs)  # type: ignore[arg-type]

    def _in_place(self) -> dict[Node, gemmd.RemoteArray]:
        """The scatters that may write a resident array, as nothing else reads what it held."""
        found = {}
        for leaf, new in self._updates.items():
            chain = [new]
            while chain[-1].op.startswith("scatter") and len(self._users[chain[-1].args[0]]) == 1:
                chain.append(chain[-1].args[0])
            if chain[-1] is leaf:
                found.update(dict.fromkeys(chain[:-1], leaf.settings["find"]()))
        return found


def _tensor_of(values: Mapping[Node, Any], node: Node) -> Tensor:
    """`values` has the inputs, what has come down, and the lists that local ops gave."""
    tensor: Tensor | None = values.get(node, node.tensor)
    if tensor is not None:
        return tensor
    if node.view:
        return node.view.of_tensor(_tensor_of(values, node.args[0]))
    results: list[Tensor] = values[node.args[0]]
    return results[int(node.settings["index"])]


def _turns(order: Sequence[Node]) -> dict[Node, int]:
    """When each value is first there. This process has the even turns, and the server the odd."""
    turns: dict[Node, int] = {}
    for node in order:
        turn = max((turns[one] for one in node.operands), default=0)
        if node.op == "local":
            turn += turn % 2
        elif node.op not in ("input", "constant", "view", "result"):
            turn |= 1
        turns[node] = turn
    return turns


def _whole(node: Node) -> Node:
    """What travels in place of a view that is no smaller."""
    return node.without(Reshape, Permute, Expand)
