"""The benchmark cases that run whole networks through gemmd.torch, against PyTorch itself.

Usage: jobs.py [--tiny] [CASE_PREFIX...]

Prints a JSON object for each row. The networks are Hugging Face's, with random weights. With
--tiny they are a few kilobytes and every baseline runs on the CPU, which only tries out this
program. Without it, a machine without a GPU or transformers gives no rows.
"""

import argparse
import copy
import functools
import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import gemmd
import gemmd.torch
from serving import server

Pass = Callable[[], Tensor]

_TARGETS = {"job/encoder": 0.9, "job/encoder_cpu": 4, "job/decode": 0.5}
_CPU_THREADS = 4
_BATCHES = (1, 8, 32)
_PROMPT, _CACHE = 128, 256
_BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
_MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
# The class, its sizes, and the length of an input.
_ENCODERS: dict[str, tuple[str, dict[str, int], int]] = {
    "MiniLM": ("BertModel", _MINILM, 32),
    "BERT-base": ("BertModel", _BASE, 128),
    "ViT-base": ("ViTModel", _BASE, 224),
}
_LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
_TINY = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "vocab_size": 64,
}


class _Pooled(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        states: Tensor = self.model(x).last_hidden_state
        return states.mean(1)


class _Decoder(nn.Module):
    """Takes tokens and the position of the first, and gives the logits of the next."""

    def __init__(self, model: Any) -> None:
        import transformers  # noqa: PLC0415 - Other cases run without it.

        super().__init__()
        config, self.model = model.config, model
        self.cache: Any = transformers.StaticCache(config, _CACHE)
        sizes = 1, config.num_key_value_heads, config.head_dim
        self.cache.early_initialization(*sizes, model.dtype, model.device)

    def forward(self, tokens: Tensor, position: Tensor) -> Tensor:
        for layer in self.cache.layers:
            layer.cumulative_length.copy_(position)
        logits: Tensor = self.model(tokens, past_key_values=self.cache, logits_to_keep=1).logits
        return logits[:, -1]


class _Bench:
    def __init__(self, gpu: gemmd.Client, tiny: bool) -> None:
        self._gpu = gpu
        self._tiny = tiny
        self._device = "cpu" if tiny else "cuda"

    def encoders(self, cases: list[str]) -> Iterator[dict[str, Any]]:
        """Each pass takes its input from this process's memory, and leaves its result there."""
        rivals = {
            "job/encoder": ("eager PyTorch", self._device, (torch.float32, torch.bfloat16)),
            "job/encoder_cpu": (f"PyTorch on {_CPU_THREADS} threads", "cpu", (torch.float32,)),
        }
        for name, (kind, sizes, length) in _ENCODERS.items():
            for dtype in (torch.float32, torch.bfloat16):
                chosen = [case for case in cases if case in rivals and dtype in rivals[case][2]]
                if not chosen:
                    continue
                model = _Pooled(self._network(kind, sizes, dtype))
                torch.compiler.reset()
                remote = torch.compile(model, backend=gemmd.torch.backend(self._gpu))
                for case in chosen:
                    baseline, device, _ = rivals[case]
                    local = copy.deepcopy(model).to(device)
                    for batch in _BATCHES[:1] if self._tiny else _BATCHES:
                        x = torch.randint(_TINY["vocab_size"], (batch, length))
                        if kind == "ViTModel":
                            x = torch.randn(batch, 3, length, length, dtype=dtype)
                        shape = f"{name} {batch}x{length} {str(dtype).removeprefix('torch.')}"
                        theirs = functools.partial(_there_and_back, local, x, device)
                        yield self._row(case, shape, baseline, functools.partial(remote, x), theirs)

    def decoder(self) -> dict[str, Any]:
        """A token after a prompt: its number goes in, and the logits of the next come out.

        The weights are named arrays, as those of a preloaded checkpoint are.
        """
        model = self._network("LlamaForCausalLM", _LLAMA, torch.bfloat16)
        prompt, start = torch.randint(_TINY["vocab_size"], (1, _PROMPT)), torch.tensor(0)
        token, position = prompt[:, :1].clone(), torch.tensor(_PROMPT)
        dynamic = [{1: torch.export.Dim("length", max=_CACHE)}, None]
        exported = torch.export.export(_Decoder(model), (prompt, start), dynamic_shapes=dynamic)
        for name, weight in exported.named_parameters():
            self._gpu.put(weight.detach(), name=name)
        remote = gemmd.torch.load(exported, self._gpu, weights="")
        remote(prompt, start)

        local = _Decoder(copy.deepcopy(model).to(self._device))
        local(prompt.to(self._device), start.to(self._device))
        inputs = token.to(self._device), position.to(self._device)
        step = functools.partial(local, *inputs)
        replay = step if self._tiny else _captured(step)

        def theirs() -> Tensor:
            inputs[0].copy_(token)
            inputs[1].copy_(position)
            return replay().cpu()

        ours = functools.partial(remote, token, position)
        return self._row("job/decode", "Llama 1B bfloat16", "PyTorch as a CUDA graph", ours, theirs)

    def _network(self, name: str, sizes: dict[str, Any], dtype: torch.dtype) -> nn.Module:
        import transformers  # noqa: PLC0415 - Other cases run without it.

        kind = getattr(transformers, name)
        with torch.device(self._device):  # A GPU draws the weights far sooner.
            model: nn.Module = kind(kind.config_class(**sizes | (_TINY if self._tiny else {})))
        return model.to(dtype).cpu().eval()

    def _row(self, case: str, shape: str, rival: str, ours: Pass, theirs: Pass) -> dict[str, Any]:
        with gemmd.torch.report() as report:
            got, expected = ours(), theirs()
        error = float((got.float() - expected.float()).norm() / expected.float().norm())
        if not error < (1e-3 if got.dtype == torch.float32 else 0.1):
            raise ArithmeticError(f"{case}, {shape}: the results differ by {error:.2g}")
        if report.calls != 1 or report.local:
            raise RuntimeError(f"{case}, {shape}: a pass is not one call\n{report}")
        times = [self._milliseconds(one) for one in (ours, theirs)]
        if stats := self._gpu.last_stats:
            print(f"{shape}: {stats.compute_seconds * 1e3:.2f} ms on the device", file=sys.stderr)
        return {
            "case": case,
            "shape": f"{shape}, tiny" if self._tiny else shape,
            "baseline": "PyTorch on the CPU" if self._tiny else rival,
            "ours_value": times[0],
            "baseline_value": times[1],
            "unit": "ms",
            "ratio": times[1] / times[0],
            "target": _TARGETS[case],
        }

    def _milliseconds(self, run: Pass) -> float:
        """The median of a quarter of a second's passes, or of three, after as long to warm up."""
        for least in (0, 3):
            times: list[float] = []
            while len(times) < least or (sum(times) < 0.25 and not self._tiny):
                start = time.perf_counter()
                run()
                times.append(time.perf_counter() - start)
        return statistics.median(times) * 1e3


def _there_and_back(model: nn.Module, x: Tensor, device: str) -> Tensor:
    y: Tensor = model(x.to(device))
    return y.cpu()


def _captured(step: Pass) -> Pass:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def main() -> None:
    """Runs the cases that have one of the prefixes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("prefixes", nargs="*", metavar="CASE_PREFIX")
    arguments = parser.parse_args()
    cases = [case for case in _TARGETS if case.startswith(tuple(arguments.prefixes) or "")]
    if not cases:
        return
    if not arguments.tiny:
        if not torch.cuda.is_available() or not importlib.util.find_spec("transformers"):
            print("jobs.py: skipped; the job/ cases need a GPU and transformers", file=sys.stderr)
            return
        torch.set_num_threads(_CPU_THREADS)
    torch.manual_seed(0)
    with server() as ready, gemmd.connect(ready["grpc"]) as gpu, torch.no_grad():
        bench = _Bench(gpu, arguments.tiny)
        for row in bench.encoders(cases):
            print(json.dumps(row), flush=True)
        if "job/decode" in cases:
            print(json.dumps(bench.decoder()), flush=True)


if __name__ == "__main__":
    main()
