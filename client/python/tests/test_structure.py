"""The package keeps its layers, and its copies of the API agree with the proto."""

import ast
import datetime
import graphlib
from pathlib import Path

import grpc
import pytest

import gemmd
from gemmd import _client, _dtypes
from gemmd._graph import recipes
from gemmd._ops import products
from gemmd.v1 import buffer_pb2, gemm_pb2, matrix_pb2, service_pb2_grpc

PACKAGE = Path(gemmd.__file__).parent
BASE = {"v1", "wire", "_buffer", "_dtypes", "_errors", "_reasons"}
# What each layer may import, besides itself. The modules above them may import any layer.
LAYERS = {
    **dict.fromkeys(BASE, BASE),
    "_graph": BASE,
    "_transport": BASE,
    "_ops": BASE | {"_graph"},
    "_calls": BASE | {"_graph", "_transport"},
}


@pytest.fixture(scope="module")
def imports():
    """For each module, those of the package that it imports: anywhere, and for any purpose."""
    files = {
        ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): file
        for file in PACKAGE.rglob("*.py")
    }

    def imported_by(node):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            return [name if name in files else node.module for name in names]
        return []

    return {
        module: {
            name for node in ast.walk(ast.parse(file.read_text())) for name in imported_by(node)
        }
        & files.keys()
        for module, file in files.items()
    }


def layer_of(module):
    return [*module.split("."), ""][1]


def test_there_is_no_import_cycle(imports):
    assert "gemmd._client" in imports["gemmd"]
    graphlib.TopologicalSorter(imports).prepare()


def test_a_layer_imports_only_those_below_it(imports):
    assert LAYERS.keys() <= set(map(layer_of, imports))
    upward = [
        f"{module} imports {name}"
        for module, names in imports.items()
        if (layer := layer_of(module)) in LAYERS
        for name in names
        if layer_of(name) not in LAYERS[layer] | {layer}
    ]
    assert not upward


@pytest.mark.parametrize(
    ("table", "enum"),
    [
        (_dtypes.TO_WIRE, matrix_pb2.DataType),
        (recipes.RECIPES, matrix_pb2.Recipe),
        (recipes.ORIENTATIONS, matrix_pb2.Orientation),
        (recipes.LAYOUTS, matrix_pb2.ScaleLayout),
        (products.ACTIVATIONS, gemm_pb2.Activation),
        (products.PRECISIONS, gemm_pb2.Precision),
    ],
)
def test_every_value_of_an_enum_has_a_name_in_python(table, enum):
    assert {0, *table.values()} == set(enum.values())


def test_the_range_of_leases_is_the_servers(server):
    shortest, longest = _client._LEASE_RANGE
    with grpc.insecure_channel(server.address) as channel:
        stub = service_pb2_grpc.GemmServiceStub(channel)
        for lease in (shortest, longest):
            with gemmd.connect(server.address, lease=lease) as gpu:
                gpu.zeros(1)
        for lease in (shortest - 0.5, longest + 0.5):
            request = buffer_pb2.CreateBufferRequest(lease=datetime.timedelta(seconds=lease))
            with pytest.raises(grpc.RpcError, match="lease"):
                stub.CreateBuffer(request)
