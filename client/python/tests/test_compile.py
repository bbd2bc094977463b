"""`torch.compile` with `gemmd.torch.backend`."""

import copy
import gc
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gemmd.torch
import networks
from gemmd.torch import OffloadWarning, _programs, backend, report
from servers import eventually

pytestmark = pytest.mark.filterwarnings("error::gemmd.torch.OffloadWarning")


@pytest.fixture(autouse=True)
def _start_afresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


def perceptron():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8))


def weight_bytes(model):
    return sum(one.nbytes for one in model.parameters())


@pytest.mark.parametrize("name", networks.NAMES)
def test_a_network_is_one_call(proxy, name):
    model, inputs = networks.network(name), networks.inputs(name)
    with gemmd.connect(proxy.address) as gpu:
        fast = torch.compile(model, backend=backend(gpu), fullgraph=True)
        fast(**inputs)
        proxy.calls.clear()
        inputs = networks.inputs(name)
        with report() as done:
            results = fast(**inputs)
        assert proxy.calls == {"RunProgram": 1}
    assert_close(dict(results), dict(model(**inputs)), atol=1e-4, rtol=1e-4)
    assert (done.graphs, done.calls, done.local, done.prepared) == (1, 1, {}, 0)
    assert done.steps["attention"] >= 2
    # Each attention's heads are joined by a copy. The other is of the mask, or of image patches.
    assert done.steps["convert"] <= done.steps["attention"] + 1
    assert done.steps["gemm_grouped"] == (4 if name in ("mixtral", "phimoe") else 0)


def test_shapes_may_change_and_only_the_latest_programs_are_kept(gpu, monkeypatch):
    monkeypatch.setattr(_programs, "MOST_SHAPES", 3)
    model = networks.network("llama", num_hidden_layers=1)
    fast = torch.compile(model, backend=backend(gpu), dynamic=True)
    prepared = []
    for shape in [(2, 5), (3, 6), (2, 5), (2, 9), (4, 4), (2, 5), (3, 6)]:
        inputs = networks.inputs("llama", *shape)
        with report() as done:
            assert_close(fast(**inputs).logits, model(**inputs).logits, atol=1e-4, rtol=1e-4)
        assert done.uploaded_bytes < 2000 or not prepared  # Masks and rotations.
        prepared.append(done.prepared)
    assert prepared == [1, 1, 0, 1, 1, 0, 1]


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight[3, 3].add_(1),
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: setattr(layer.weight, "data", torch.randn(8, 64)),
        lambda layer: setattr(layer.weight, "data", layer.weight.data.view(64, 8).T),
        lambda layer: layer.weight.share_memory_().data[1, 1].add_(1),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(8, 64))),
        lambda layer: layer.load_state_dict({"weight": torch.randn(8, 64)}, strict=False),
    ],
)
def test_only_a_weight_that_changed_goes_up_again(gpu, change):
    model, x = perceptron(), torch.randn(3, 32)
    fast = torch.compile(model, backend=backend(gpu))
    with report() as first:
        fast(x)
        fast(x[:2])
    change(model[2])
    with report() as second:
        assert_close(fast(x), model(x))
    assert first.uploaded_bytes == weight_bytes(model)
    assert second.uploaded_bytes == model[2].weight.nbytes


def test_the_python_in_a_pass_does_not_grow_with_the_weights(gpu):
    def functions_called(layers):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
        fast, x, events = torch.compile(model, backend=backend(gpu)), torch.randn(3, 4), []
        fast(x)
        sys.setprofile(lambda frame, event, _: events.append((event, frame.f_code.co_filename)))
        try:
            fast(x)
        finally:
            sys.setprofile(None)
        package = str(Path(gemmd.__file__).parent)
        return sum(event == "call" and file.startswith(package) for event, file in events)

    assert 0 < functions_called(30) < functions_called(1) + 30


def test_refresh_sends_a_write_that_left_no_trace(gpu):
    model, x, compiler = perceptron(), torch.randn(3, 32), backend(gpu)
    fast = torch.compile(model, backend=compiler)
    fast(x)
    model[2].weight.data[1, 1] = 9
    compiler.refresh()
    assert_close(fast(x), model(x))


def test_models_that_share_a_graph_keep_their_weights_until_they_go(gpu):
    before = len(gpu.buffers())
    run = torch.compile(lambda model, x: model(x), backend=backend(gpu))
    models, x = [perceptron(), perceptron()], torch.randn(3, 32)
    with report() as done:
        for index in (0, 1, 0, 1):
            assert_close(run(models[index], x), models[index](x))
    assert (done.prepared, done.uploaded_bytes) == (2, 2 * weight_bytes(models[0]))
    assert len(gpu.buffers()) == before + 8
    models.pop()
    gc.collect()
    eventually(lambda: len(gpu.buffers()) == before + 4)


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_quantized_weights_give_what_their_rounded_values_give(gpu, recipe):
    model, x = perceptron(), torch.randn(3, 32)
    rounded = copy.deepcopy(model)
    for layer in rounded[::2]:
        layer.weight.copy_(torch.from_numpy(gpu.dequantize(gpu.quantize(layer.weight, recipe))))
    with report() as done:
        got = torch.compile(model, backend=backend(gpu, quantize=recipe))(x)
    assert_close(got, rounded(x))
    assert not torch.allclose(got, model(x), atol=1e-3)
    assert (done.steps, done.uploaded_bytes) == ({"gemm": 2}, weight_bytes(model))


@pytest.mark.parametrize("setting", ["quantize", "precision"])
def test_an_unknown_setting_is_refused_at_once(gpu, setting):
    with pytest.raises(ValueError, match=setting):
        backend(gpu, **{setting: "int3"})


def test_autocast_converts_each_weight_once(gpu):
    model, x = perceptron(), torch.randn(3, 32)
    fast = torch.compile(model, backend=backend(gpu))
    with torch.autocast("cpu"), report() as done:
        for rows in (x, x[:2]):
            assert_close(fast(rows), model(rows), atol=0.02, rtol=0.02)
    assert done.uploaded_bytes == weight_bytes(model) // 2
    assert done.steps == {"convert": 2, "gemm": 4}
    assert_close(fast(x), model(x))


def test_the_report_says_what_ran_where(gpu):
    def function(x):
        y = x.exp().sort().values * 2
        torch._dynamo.graph_break()
        return y.sum()

    x = torch.randn(5)
    with report() as done:
        assert_close(torch.compile(function, backend=backend(gpu))(x), function(x))
    assert str(done) == (
        "graphs: 2, calls: 3, programs prepared: 3, bytes uploaded: 0\n"
        "on the server: 1 exp, 1 multiply, 1 sum\n"
        "in this process: 1 aten.sort.default"
    )


def test_a_graph_that_cannot_be_lowered_runs_locally_with_a_warning(gpu):
    def function(x):
        return (x * 2).as_strided((2, 2), (1, 1))

    x = torch.randn(4)
    with pytest.warns(OffloadWarning, match="as_strided"), report() as done:
        assert_close(torch.compile(function, backend=backend(gpu))(x), function(x))
    assert (done.calls, done.local) == (0, {"mul": 1, "as_strided": 1})


def test_a_backward_pass_says_that_it_is_for_inference(gpu):
    model, x = perceptron(), torch.randn(3, 32)
    with torch.enable_grad():
        y = torch.compile(model, backend=backend(gpu))(x)
        assert_close(y, model(x))
        with pytest.raises(RuntimeError, match="inference only"):
            (y.sum() + model[0].bias.sum()).backward()
        with pytest.raises(RuntimeError, match="inference only"):
            torch.compile(lambda x, y: x.add_(y), backend=backend(gpu))(x[:, :8].clone(), y)


def test_gradients_within_a_graph_are_right(gpu):
    gradient, x = torch.func.grad(lambda x: x.sin().sum()), torch.randn(3)
    with pytest.warns(OffloadWarning, match="computes gradients"):
        assert_close(torch.compile(gradient, backend=backend(gpu), fullgraph=True)(x), x.cos())


def test_a_frozen_part_can_feed_one_that_trains(gpu):
    body, head = perceptron().requires_grad_(False), nn.Linear(8, 1)
    x = torch.randn(3, 32)
    with torch.enable_grad():
        losses = (head(one(x)).sum() for one in (torch.compile(body, backend=backend(gpu)), body))
        assert_close(*(torch.autograd.grad(loss, head.weight) for loss in losses))


def test_buffers_that_a_pass_changes_are_changed_here(gpu):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    local, fast = copy.deepcopy(model), torch.compile(model, backend=backend(gpu))
    with report() as done:
        for x in torch.randn(3, 5, 4):
            assert_close(fast(x), local(x))
    assert_close(model.state_dict(), local.state_dict())
    assert done.prepared == 1


def test_a_buffer_that_keeps_changing_stops_costing_programs(gpu):
    model, x = nn.BatchNorm1d(4).eval(), torch.randn(5, 4)
    fast = torch.compile(model, backend=backend(gpu))
    for _ in range(6):
        model.running_mean += 1
        with report() as done:
            assert_close(fast(x), model(x))
    assert done.prepared == 0


def test_results_share_memory_as_they_do_in_pytorch(gpu):
    def function(x):
        y = x.exp()
        return y, y[0], x.exp(), x.T, x.clone(), torch.ones(2)

    fast = torch.compile(function, backend=backend(gpu))
    for _ in range(2):
        ours, theirs = fast(torch.zeros(2, 2)), function(torch.zeros(2, 2))
        for one in (*ours, *theirs):
            one.add_(1)
        assert_close(ours, theirs, check_stride=True)


def test_arguments_that_overlap_see_each_others_writes(gpu):
    def function(x, y):
        x += 1
        return y * 2

    x = torch.zeros(3)
    assert torch.compile(function, backend=backend(gpu))(x, x[1:]).tolist() == [2, 2]


def test_python_numbers_may_change(gpu):
    fast = torch.compile(lambda x, a, n: x[:n] * a, backend=backend(gpu))
    x = torch.randn(6)
    for a, n in [(1.5, 2), (2.5, 3), (3.5, 3), (3.5, 4)]:
        assert_close(fast(x, a, n), x[:n] * a)


def test_random_numbers_are_new_in_each_pass(gpu):
    def function(x):
        return nn.functional.dropout(x) * 2 + torch.rand(9) - torch.rand(9)

    fast, x = torch.compile(function, backend=backend(gpu)), torch.ones(9)
    results = []
    for run in (fast, function):
        torch.manual_seed(0)
        results.append([run(x), run(x)])
    assert_close(*results)


@pytest.mark.parametrize("norm_first", [False, True])
@torch.inference_mode()
def test_pytorchs_own_layers_in_inference_mode(gpu, norm_first):
    settings = {"activation": "gelu" if norm_first else "relu", "norm_first": norm_first}
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **settings).eval()
    for parameter in layer.parameters():
        parameter.normal_(std=0.5)

    def function(x, padding, later):
        y = layer(x, src_key_padding_mask=padding) if norm_first else layer(x, later)
        return layer(y), layer.self_attn(x, x, x, padding, average_attn_weights=norm_first)

    given = torch.randn(2, 5, 8), torch.arange(10).view(2, 5) > 7, torch.ones(5, 5).triu(1).bool()
    with report() as done:
        assert_close(torch.compile(function, backend=backend(gpu))(*given), function(*given))
    assert (done.calls, done.local) == (1, {})
