import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gemmd
import gemmd.torch
from gemmd.torch._tensors import current_client
from servers import Server, eventually

OPERATORS = torch.ops.gemmd


@pytest.fixture(autouse=True)
def _use_the_server(gpu):
    torch.manual_seed(0)
    gemmd.torch.use(gpu)


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def fp8(*shape):
    return torch.randint(-3, 4, shape).to(torch.float8_e4m3fn)


def local_scaled_matmul(a, b, scale_a, scale_b, bias):
    return (a.float() * scale_a) @ (b.float() * scale_b) + bias


def local_add_rms_norm(x, residual, weight):
    return nn.functional.rms_norm(x + residual, weight.shape, weight, 1e-6), x + residual


def assert_same_values_and_gradients(ours, theirs, inputs):
    leaves = [x for x in inputs if x is not None and x.requires_grad]
    actual, expected = (torch.atleast_1d(f(*inputs)) for f in (ours, theirs))
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    outputs = expected if isinstance(expected, tuple) else [expected]
    weights = [torch.randn_like(output) for output in outputs]
    gradients = [torch.autograd.grad(result, leaves, weights) for result in (actual, expected)]
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 4), (4, 5)),
        ((4,), (4,)),
        ((2, 3, 4), (4,)),
        ((4,), (2, 4, 5)),
        ((2, 1, 3, 4), (3, 4, 2)),
    ],
)
def test_matmul(left, right, dtype):
    inputs = leaf(*left, dtype=dtype), leaf(*right, dtype=dtype)
    assert_same_values_and_gradients(gemmd.torch.matmul, torch.matmul, inputs)


def test_bfloat16_goes_both_ways():
    a = torch.randint(-3, 4, (4, 6)).bfloat16()
    assert_close(gemmd.torch.matmul(a[:, ::2].T, a), a[:, ::2].T @ a, rtol=0, atol=0)


@pytest.mark.parametrize("batch", [(), (3,), (2, 3), (0,)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_linear(batch, has_bias):
    inputs = leaf(*batch, 4), leaf(5, 4), leaf(5) if has_bias else None
    assert_same_values_and_gradients(gemmd.torch.linear, nn.functional.linear, inputs)


@pytest.mark.parametrize(("left", "right"), [((), ()), ((3, 1), (1, 5)), ((1,), (1, 5))])
def test_scaled_matmul(left, right):
    inputs = fp8(3, 16), fp8(16, 5), leaf(*left), leaf(*right), leaf(5)
    assert_same_values_and_gradients(gemmd.torch.scaled_matmul, local_scaled_matmul, inputs)


def test_scaled_matmul_refuses_scales_along_the_summed_axis():
    with pytest.raises(ValueError, match="scale_a has shape"):
        gemmd.torch.scaled_matmul(fp8(4, 4), fp8(4, 4), torch.ones(1, 4), torch.ones(()))


def test_add_rms_norm():
    def in_place(x, residual, weight):
        x, residual = x.clone(), residual.clone()
        gemmd.torch.add_rms_norm_(x, residual, weight)
        return x, residual

    inputs = leaf(2, 3, 8), leaf(2, 3, 8), leaf(8)
    assert_same_values_and_gradients(gemmd.torch.add_rms_norm, local_add_rms_norm, inputs)
    assert_same_values_and_gradients(in_place, local_add_rms_norm, inputs)
    with torch.no_grad():
        assert_close(in_place(*inputs), local_add_rms_norm(*inputs))


def test_operators_pass_opcheck():
    layer = gemmd.torch.offload(nn.Linear(4, 5))
    int8 = torch.randint(-3, 4, (4, 4), dtype=torch.int8)
    for operator, arguments in [
        (OPERATORS.matmul, (leaf(2, 3, 4), leaf(4, 5))),
        (OPERATORS.matmul, (leaf(2, 3, 4), leaf(4))),
        (OPERATORS.linear, (leaf(2, 3, 4), leaf(5, 4), leaf(5))),
        (OPERATORS.linear, (leaf(3, 4), leaf(5, 4))),
        (OPERATORS.scaled_matmul, (int8, int8, leaf(4, 1), leaf(), leaf(4), torch.bfloat16)),
        (OPERATORS.add_rms_norm, (leaf(3, 8), leaf(3, 8), leaf(8), 1e-6)),
        (OPERATORS.add_rms_norm_, (torch.randn(3, 8), torch.randn(3, 8), torch.randn(8), 1e-6)),
        (OPERATORS.resident_linear, (leaf(3, 4), layer._weights.handle, 5, layer.bias, True)),
    ]:
        torch.library.opcheck(operator, arguments)


@pytest.mark.parametrize("training", [False, True])
def test_everything_compiles_into_one_graph(training):
    layer = gemmd.torch.offload(nn.Linear(16, 16))
    a = fp8(3, 16)

    def block(x, weight, scale):
        hidden = layer(gemmd.torch.linear(x, weight))
        residual = gemmd.torch.scaled_matmul(a, weight.detach().to(a.dtype), scale, scale)
        gemmd.torch.add_rms_norm_(hidden, residual, weight[0])
        return gemmd.torch.matmul(hidden, residual.T)

    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    inputs = leaf(3, 16), leaf(16, 16), leaf()
    if training:
        assert_same_values_and_gradients(compiled, block, inputs)
    else:
        with torch.no_grad():
            assert_close(compiled(*inputs), block(*inputs))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: gemmd.torch.matmul(x, torch.ones(4, 4)),
        lambda x: OPERATORS.linear(torch.ones(4, 4), x),
        lambda x: gemmd.torch.scaled_matmul(fp8(4, 4), fp8(4, 4), x[:, :1], torch.ones(())),
        lambda x: gemmd.torch.add_rms_norm(x, x, torch.ones(4))[0],
        lambda x: gemmd.torch.RemoteLinear(current_client().put([[1.0] * 4]))(x[0]),
    ],
)
def test_forward_mode_gradients_are_refused_rather_than_zero(function):
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(function, (torch.ones(4, 4),), (torch.ones(4, 4),))


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_autocast_gives_the_types_of_local_products(narrow, dtype):
    local, x = nn.Linear(4, 4, dtype=dtype), leaf(3, 4, dtype=dtype)
    remote = gemmd.torch.offload(local)
    for ours, theirs in [
        (remote, local),
        (lambda x: gemmd.torch.matmul(x, x.T), lambda x: x @ x.T),
        (lambda x: gemmd.torch.linear(x, local.weight, local.bias), local),
    ]:
        with torch.autocast("cpu", narrow):
            results = ours(x), theirs(x)
        assert_close(*results, rtol=0.02, atol=0.05)
        assert_close(*(torch.autograd.grad(y.sum(), x) for y in results), rtol=0.02, atol=0.05)


def test_an_offloaded_model_agrees_and_frees_its_weights(gpu):
    first, tied = nn.Linear(8, 8), nn.Linear(8, 8, bias=False)
    tied.weight = first.weight
    local = nn.Sequential(first, nn.ReLU(), nn.Sequential(tied, first))
    before = {buffer.id for buffer in gpu.buffers()}

    model = copy.deepcopy(gemmd.torch.offload(copy.deepcopy(local)))
    assert [name for name, _ in model.named_parameters()] == ["0.bias"]
    assert {buffer.id for buffer in gpu.buffers()} - before == {model[0].weight.id}
    assert_same_values_and_gradients(model, local, [leaf(2, 3, 8)])
    del model
    eventually(lambda: {buffer.id for buffer in gpu.buffers()} <= before)


@pytest.mark.filterwarnings("ignore::gemmd.torch.OffloadWarning")
@torch.no_grad()
def test_pytorchs_fused_encoder_can_be_offloaded():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x = torch.randn(1, 3, 8)
    padding = torch.zeros(1, 3, dtype=torch.bool)
    expected = model(x)
    assert_close(gemmd.torch.offload(model)(x, src_key_padding_mask=padding), expected)


@pytest.mark.parametrize(("recipe", "loss"), [("mxfp8", 0.05), ("nvfp4", 0.15)])
def test_quantized_offloading(recipe, loss):
    local, x = nn.Linear(64, 32, bias=False), leaf(4, 64)
    remote = gemmd.torch.offload(local, quantize=recipe)
    assert 0 < (remote(x) - local(x)).norm() / local(x).norm() < loss
    remote(x).sum().backward()
    assert_close(x.grad[0], torch.from_numpy(remote.weight.numpy()).sum(0))


def test_a_failed_offload_leaves_the_model_alone():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 100_000))
    with (
        Server("--max_resident_bytes=100000") as server,
        gemmd.connect(server.address) as small,
        pytest.raises(gemmd.ResourceExhaustedError),
    ):
        gemmd.torch.offload(model, small)
    assert [type(layer) for layer in model] == [nn.Linear, nn.Linear]
