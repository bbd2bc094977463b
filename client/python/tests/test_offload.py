"""`offload` on models that do more with their linear layers than call them."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import gemmd.torch
from gemmd.torch import OffloadWarning, RemoteLinear, offload, restore

pytestmark = pytest.mark.filterwarnings("error::gemmd.torch.OffloadWarning")


@pytest.fixture(autouse=True)
def _use_the_server(gpu):
    torch.manual_seed(0)
    gemmd.torch.use(gpu)


def moved(model):
    return [name for name, module in model.named_modules() if isinstance(module, RemoteLinear)]


def gpt2():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 2, "n_embd": 8, "n_head": 2, "n_positions": 8, "vocab_size": 16}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def with_hook(layer):
    layer.register_forward_hook(lambda module, inputs, output: output * 2)
    return layer


def with_another_forward(layer):
    layer.forward = torch.relu
    return layer


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "customize",
    [
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        with_hook,
        with_another_forward,
    ],
)
def test_a_layer_that_computes_something_else_stays_and_is_reported(customize):
    model, trained = (nn.Sequential(customize(nn.Linear(4, 4)), nn.Linear(4, 4)) for _ in range(2))
    model.load_state_dict(trained.state_dict())
    with pytest.warns(OffloadWarning, match="1 layers moved.*'0") as caught:
        offload(model)
    assert {name[0] for name in caught.pop(OffloadWarning).message.layers} == {"0"}
    assert moved(model) == ["1"]
    x = torch.randn(2, 4)
    assert_close(model(x), trained(x))


@torch.no_grad()
def test_a_parent_that_reads_its_layers_weights_gives_the_same_output():
    wavlm = pytest.importorskip("transformers.models.wavlm.modeling_wavlm")
    attention = wavlm.WavLMAttention(8, 2).eval()
    x = torch.randn(1, 5, 8)
    expected = attention(x)[0]
    with pytest.warns(OffloadWarning, match="of type WavLMAttention"):
        offload(attention)
    assert len(moved(attention)) == 5
    assert_close(attention(x)[0], expected)


def test_the_weight_reads_as_a_tensor_and_refuses_writes(gpu, server):
    local, x = nn.Linear(4, 3), torch.randn(2, 4, requires_grad=True)
    remote = offload(local)
    before = server.served("Execute")
    weight = remote.weight
    assert (weight.dtype, weight.device, weight.T.shape) == (x.dtype, x.device, (4, 3))
    assert server.served("Execute") == before
    assert_close(x @ weight.T[:, 1:], x @ local.weight.T[:, 1:])
    assert_close(*(torch.autograd.grad((x @ w.T).sum(), x) for w in (weight, local.weight)))
    for write in (
        weight.zero_,
        weight.data[0].zero_,
        weight.chunk(2)[1].zero_,
        lambda: weight.__setitem__(0, 1),
        lambda: setattr(weight, "data", torch.ones(3, 4)),
    ):
        with pytest.raises(RuntimeError, match="frozen"):
            write()

    gpu.publish({"offloaded": weight})
    assert weight.name == remote.remote_weight.name == "offloaded"
    assert_close(RemoteLinear(weight, local.bias)(x), local(x))
    assert_close(torch.from_numpy(gpu.matmul(x, weight.T)), x @ local.weight.T)
    gpu.delete(weight)


@pytest.mark.parametrize("recipe", [None, "mxfp8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_weight_does_what_its_remote_array_does(gpu, normal, recipe, dtype):
    layer = offload(nn.Linear(32, 4, dtype=dtype), quantize=recipe)
    weight, array, x = layer.weight, layer.remote_weight, normal(2, 32)
    for name in ("shape", "ndim", "size", "name", "id", "quantized"):
        assert getattr(weight, name) == getattr(array, name)
        assert getattr(weight.T, name) == getattr(array.T, name)
    assert (weight.size(), weight.size(1), len(weight)) == ((4, 32), 32, 4)
    uses = [
        lambda w: w.numpy(),
        np.asarray,
        lambda w: np.asarray(w.T, np.float64),
        lambda w: w.mT.numpy(),
        lambda w: gpu.matmul(x, w.T),
        lambda w: gpu.gemm(w, x.T, keep=True),
        lambda w: x @ w.T,
        lambda w: gpu.put(x) @ w.T,
        lambda w: w @ x.T,
        lambda w: (program := gpu.program()).run(program.matmul(x, np.eye(32, dtype="f")) @ w.T),
    ]
    if recipe:
        uses += [gpu.dequantize, lambda w: gpu.fetch(w.T).elements]
    else:
        uses += [gpu.fetch, lambda w: w.astype(np.float16), lambda w: w[1:3] - x]
        uses += [lambda w: x * w[0], lambda w: gpu.put(w[:, 1:3]), lambda w: float(w[1, 2])]
    for use in uses:
        got, expected = use(weight), use(array)
        assert type(got) is type(expected)
        assert np.asarray(got).dtype == np.asarray(expected).dtype
        assert np.asarray(got).tobytes() == np.asarray(expected).tobytes()


def test_the_weight_is_a_remote_array(gpu, ints):
    array = gpu.put(ints(3, 4))
    assert RemoteLinear(array).weight is array

    local = nn.Linear(4, 3)
    weight = offload(copy.deepcopy(local)).weight
    assert all(isinstance(one, gemmd.RemoteArray) for one in (weight, weight.T, weight[0]))
    assert_close(weight @ weight.T, local.weight @ local.weight.T)
    with pytest.raises(RuntimeError, match="frozen"):
        weight[0] = weight[1]
    q = gemmd.Quantized(np.ones((2, 2), "float8_e4m3fn"), weight[:1, :1], "per_tensor")
    assert_close(torch.from_numpy(gpu.dequantize(q)), local.weight[0, 0].expand(2, 2))

    quantized, rows = offload(nn.Linear(32, 3), quantize="mxfp8").weight, ints(1, 32)
    gpu.scatter(quantized, [1], rows, out=quantized)
    assert (quantized.numpy()[1] == rows).all()


def test_numpy_can_write_the_weight(gpu, ints):
    layer, values = offload(nn.Linear(4, 3, bias=False)), ints(3, 4)
    weight = layer.weight
    weight[...] = values
    weight += values
    gpu.add(weight, values, out=weight)
    assert_close(layer(torch.eye(4)), torch.from_numpy(3 * values.T))


class Lora(nn.Module):
    """The structure of peft's layer: a frozen base, and adapters whose type it asks for."""

    def __init__(self):
        super().__init__()
        self.base_layer = nn.Linear(4, 4).requires_grad_(False)
        self.lora_A = nn.ModuleDict({"default": nn.Linear(4, 2, bias=False)})
        self.lora_B = nn.ModuleDict({"default": nn.Linear(2, 4, bias=False)})

    def forward(self, x):
        down, up = self.lora_A["default"], self.lora_B["default"]
        return self.base_layer(x) + up(down(x.to(down.weight.dtype)))


def test_adapters_stay_local_and_train():
    local, x = nn.Sequential(Lora(), Lora()), torch.randn(3, 4)
    with pytest.warns(OffloadWarning, match="4 being trained"):
        model = offload(copy.deepcopy(local))
    assert moved(model) == ["0.base_layer", "1.base_layer"]
    for one in (local, model):
        one(x).square().sum().backward()
        torch.optim.SGD(one.parameters(), 0.1).step()
    assert_close(model.state_dict(), local.state_dict())

    assert len(moved(offload(model.requires_grad_(False)))) == 6
    assert_close(model(x), local(x))


@torch.no_grad()
def test_gpt2_moves_saves_and_comes_back(tmp_path):
    local, tokens = gpt2(), torch.tensor([[1, 2, 3]])
    expected = local(tokens).logits
    model = offload(copy.deepcopy(local))
    assert len(moved(model)) == 2 * 4 + 1
    assert_close(model(tokens).logits, expected)

    model.save_pretrained(tmp_path)
    assert_close(type(local).from_pretrained(tmp_path).state_dict(), local.state_dict())

    assert restore(model) is model
    assert str(model) == str(local)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert_close(model(tokens).logits, expected, rtol=0, atol=0)


@torch.no_grad()
def test_a_state_is_loaded_onto_the_server():
    model, other, tokens = offload(gpt2()), gpt2(), torch.tensor([[1, 2, 3]])
    model.load_state_dict(other.state_dict())
    assert_close(model(tokens).logits, other(tokens).logits)
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        offload(nn.Linear(2, 3, bias=False)).load_state_dict({"weight": torch.ones(2, 3)})


def test_a_whole_model_is_pickled_only_with_named_weights(gpu):
    local, x, file = nn.Linear(4, 3), torch.randn(4), io.BytesIO()
    with pytest.raises(TypeError, match="unnamed"):
        torch.save(offload(local), io.BytesIO())
    torch.save(RemoteLinear(gpu.put(local.weight, name="saved"), local.bias), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_close(loaded(x), local(x))
    assert_close(restore(loaded)(x), local(x))
    gpu.delete("saved")


def test_like_blocks_compile_to_one_graph():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)

        def forward(self, x):
            return self.linear(x).tanh()

    x = torch.randn(2, 4)
    for local in [Block() for _ in range(12)]:
        block = torch.compile(offload(copy.deepcopy(local)), backend=backend, fullgraph=True)
        assert_close(block(x), local(x))
    assert len(graphs) == 1


def test_a_change_of_type_reaches_the_weights():
    first, tied = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
    tied.weight = first.weight
    local, x = nn.Sequential(first, tied), torch.randn(2, 4)
    model = offload(copy.deepcopy(local)).half()
    assert model[0].remote_weight.dtype == "float16"
    assert model[0].remote_weight is model[1].remote_weight
    assert_close(model.state_dict(), local.half().state_dict(), rtol=0, atol=0)
    assert_close(model.double()(x.double()), local.double()(x.double()))
