"""`gemmd.torch.load`, and the programs that use it."""

import copy
import io
import json
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close

import gemmd
import networks
from gemmd.torch import load, report
from servers import ROOT, Server

huggingface_hub = pytest.importorskip("huggingface_hub")
safetensors = pytest.importorskip("safetensors.torch")
transformers = pytest.importorskip("transformers")

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(autouse=True)
def _start_afresh():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Function(nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        return self.function(self, x)


class Decoder(nn.Module):
    def __init__(self, model):
        super().__init__()
        # The layers of a StaticCache that slide count their tokens in Python.
        layers = [transformers.StaticLayer(8) for _ in range(model.config.num_hidden_layers)]
        self.model, self.cache = model, transformers.Cache(layers=layers)
        heads = getattr(model.config, "num_key_value_heads", 4)
        self.cache.early_initialization(1, heads, 8, model.dtype, model.device)

    def forward(self, tokens):
        return self.model(tokens, past_key_values=self.cache, use_cache=True).logits[:, -1]

    def exported(self):
        example = torch.zeros(1, 2, dtype=torch.int64, device=self.model.device)
        return export(self, (example,), dynamic_shapes=[{1: Dim("length", max=8)}])


def preloading(folder, tensors):
    (folder / "net").mkdir()
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    safetensors.save_file(copies, folder / "net/model.safetensors")
    return Server(f"--preload={folder}")


@pytest.mark.parametrize("name", networks.NAMES)
def test_a_network_is_one_call(gpu, name):
    model = networks.network(name)
    remote = load(export(model, (), networks.inputs(name)), gpu)
    inputs = dict(reversed(networks.inputs(name).items()))
    with report() as done:
        results = remote(**inputs)
    expected = model(**inputs)
    assert type(results) is type(expected)
    assert_close(dict(results), dict(expected), **CLOSE)
    assert (done.calls, done.prepared, done.uploaded_bytes) == (1, 0, 0)


@pytest.mark.parametrize(("how", "length"), [("grouped_mm", 300), ("batched_mm", 5)])
def test_experts_are_neither_sorted_nor_copied(gpu, how, length):
    model = networks.network("mixtral", experts_implementation=how, num_hidden_layers=1)
    inputs = networks.inputs("mixtral", 2, length)
    remote = load(export(model, (), inputs), gpu)
    with report() as done:
        assert_close(remote(**inputs).logits, model(**inputs).logits, **CLOSE)
    assert (done.steps["gemm_grouped"], done.steps["take"]) == (2, 1)  # That is the embedding.


def test_a_program_that_was_decomposed_and_saved(gpu):
    def accumulate(module, x):
        before = module.total.clone()
        module.total[1:] += nn.functional.layer_norm(x, (2,)).sum(0)
        return before, module.total

    model, file = Function(accumulate, total=torch.ones(3)), io.BytesIO()
    exported = export(model, (torch.randn(4, 2),), dynamic_shapes=[{0: Dim("rows")}])
    torch.export.save(exported.run_decompositions(), file)
    remote = load(torch.export.load(file), gpu)
    for rows in (3, 5):
        x = torch.randn(rows, 2)
        assert_close(remote(x), model(x))


@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral"])
def test_a_token_is_one_call_with_the_weights_and_the_cache_on_the_server(tmp_path, name):
    local = Decoder(networks.network(name, tie_word_embeddings=True))
    with torch.device("meta"):
        shell = Decoder(networks.network(name, tie_word_embeddings=True))
    stored = {key: one for key, one in local.state_dict().items() if "lm_head" not in key}
    tokens = torch.randint(networks.WORDS, (1, 8))
    with preloading(tmp_path, stored) as server, gemmd.connect(server.address) as gpu:
        remote = load(shell.exported(), gpu, weights="net/", buffers=dict(local.named_buffers()))
        first = remote(tokens[:, :3])
        assert_close(first, local(tokens[:, :3]), **CLOSE)
        with report() as done:
            for token in tokens[:, 3:].split(1, dim=1):
                assert_close(last := remote(token), local(token), **CLOSE)
        assert (done.calls, done.prepared, done.steps["scatter"]) == (5, 1, 5 * 4)
        assert done.uploaded_bytes < 200
        assert_close(last, local.model(tokens).logits[:, -1], **CLOSE)
        with pytest.raises(gemmd.Error, match="index"):
            remote(token)  # The cache is full.
        for array in remote.state.values():
            array[...] = 0
        assert_close(remote(tokens[:, :3]), first)


def test_a_quantized_checkpoint_is_used_as_it_is(tmp_path):
    def build():
        return nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))

    local, stored, tokens = build(), {}, torch.randint(9, (2, 3))
    for name, tensor in local.state_dict().items():
        if tensor.dim() == 2:
            stored[f"{name}_scale"] = scale = tensor.abs().amax(1, keepdim=True) / 448
            stored[name] = (tensor / scale).to(torch.float8_e4m3fn)
            tensor.copy_(stored[name].float() * scale)
        else:
            stored[name] = tensor.bfloat16()
            tensor.copy_(stored[name])
    exported = export(build().to("meta"), (tokens.to("meta"),))
    with preloading(tmp_path, stored) as server, gemmd.connect(server.address) as gpu:
        remote = load(exported, gpu, weights="net/")
        with report() as done:
            assert_close(remote(tokens), local(tokens))
    assert done.steps == {"take": 1, "gemm": 2, "convert": 2}


def test_published_weights_are_seen_as_they_are_now(gpu):
    x = torch.randn(2, 4)
    gpu.put(torch.zeros(3, 4), name="now.w")
    exported = export(nn.Linear(4, 3, bias=False), (x,))
    remote = load(exported, gpu, weights={"weight": "now.w"}.__getitem__)
    assert not remote(x).any()
    gpu.put(weight := torch.randn(3, 4), name="now.w")
    assert_close(remote(x), x @ weight.T)
    gpu.delete("now.w")


def test_weights_that_are_wrong_or_missing_are_named(gpu):
    x = torch.randn(2, 4)
    exported = export(nn.Linear(4, 3, bias=False), (x,))
    with pytest.raises(gemmd.NotFoundError, match="'bad/weight'"):
        load(exported, gpu, weights="bad/")
    for weight, message in [(torch.ones(4, 3), "shape"), (torch.ones(3, 4).half(), "float16")]:
        gpu.put(weight, name="bad/weight")
        with pytest.raises(ValueError, match=f"'bad/weight' .*{message}"):
            load(exported, gpu, weights="bad/")
    gpu.delete("bad/weight")
    with pytest.raises(ValueError, match="weight is on the meta device"):
        load(export(nn.Linear(4, 3, bias=False).to("meta"), (x.to("meta"),)), gpu)
    with pytest.raises(ValueError, match="no tensor of that name"):
        load(exported, gpu, buffers={"wait": x})
    with pytest.raises(ValueError, match="not both"):
        load(exported, gpu, weights="bad/", quantize="mxfp8")
    with pytest.raises(TypeError, match="not a Linear"):
        load(nn.Linear(1, 1), gpu)


@pytest.mark.parametrize(
    ("function", "name"),
    [(lambda _, x: x.sort().values, "aten.sort"), (lambda _, x: x.nonzero(), "aten.nonzero")],
)
def test_an_op_that_the_server_lacks_is_named(gpu, function, name):
    with pytest.raises(NotImplementedError, match=name):
        load(export(Function(function), (torch.ones(3),)), gpu)


def test_arguments_must_be_what_was_exported(gpu):
    model = Function(lambda _, x: x * 2 if x.shape[0] % 2 else x * 3)
    remote = load(export(model, (torch.ones(3, 2),), dynamic_shapes=[{0: Dim.AUTO}]), gpu)
    assert_close(remote(torch.ones(5, 2)), torch.full((5, 2), 2.0))
    for x in (torch.ones(4, 2), torch.ones(3, 3), torch.ones(3), torch.ones(3, 2, device="meta")):
        with pytest.raises(ValueError, match="x"):
            remote(x)
    with pytest.raises(TypeError, match=r"exported as torch\.float32"):
        remote(torch.ones(3, 2).double())
    with pytest.raises(TypeError, match="1 positional"):
        remote(x=torch.ones(3, 2))
    with torch.enable_grad(), pytest.raises(RuntimeError, match="inference only"):
        remote(torch.ones(3, 2, requires_grad=True)).sum().backward()


def test_state_is_read_before_it_is_written(gpu):
    def shuffle(module, x):
        a, b, old = module.a.clone(), module.b.T.clone(), module.c.sum()
        module.a.copy_(b)
        module.b.copy_(a + x)
        module.c[0] = x[0]
        return a, b.reshape(-1) * 2, module.c * 2, old

    model = Function(shuffle, **dict(zip("abc", torch.randn(3, 2, 2).clone(), strict=True)))
    local = copy.deepcopy(model)
    remote = load(export(model, (torch.ones(2, 2),)), gpu)
    for x in torch.randn(3, 2, 2):
        assert_close(remote(x), local(x))
    state = {name: torch.from_numpy(array.numpy()) for name, array in remote.state.items()}
    assert_close(state, dict(local.named_buffers()))


def test_the_benchmarks_of_whole_jobs_run(run_python):
    printed = run_python(ROOT / "bench/peers/jobs.py", "--tiny", "job/encoder_cpu", "job/decode")
    cases = [json.loads(line)["case"] for line in printed.splitlines()]
    assert cases == ["job/encoder_cpu"] * 3 + ["job/decode"]


@pytest.mark.network
def test_the_example_of_embeddings(run_python):
    printed = run_python(ROOT / "examples/python/embed_and_search.py")
    assert "graphs: 1, calls: 1," in printed
    assert "in this process: nothing" in printed
    assert "agree" in printed


@pytest.mark.network
def test_the_example_of_generation_gives_pytorchs_tokens(tmp_path):
    name, prompt = "distilbert/distilgpt2", "My favourite thing about the sea is"
    (tmp_path / "distilgpt2").mkdir()
    weights = huggingface_hub.hf_hub_download(name, "model.safetensors")
    (tmp_path / "distilgpt2/model.safetensors").symlink_to(weights)
    with Server(f"--preload={tmp_path}") as server:
        command = [sys.executable, ROOT / "examples/python/generate_text.py", prompt]
        environment = {**os.environ, "GEMMD_SERVER": server.address}
        printed = subprocess.check_output(command, env=environment, text=True, timeout=600)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = transformers.AutoModelForCausalLM.from_pretrained(name).generate(
        **tokenizer(prompt, return_tensors="pt"), max_new_tokens=16, do_sample=False
    )
    assert printed.startswith(f"{tokenizer.decode(tokens[0])}\n15 calls")
    assert "agree" in printed
