"""The engines that torch_peer.py times. Each is imported only when it runs, RecKV included."""

import contextlib
import functools
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_model import DEFAULT_CONFIG, DTYPES, Batch, Model, capture, save_model

# A Run answers the request, with logits as [users, candidates, outputs].
Run = Callable[[], Any]


@dataclass(eq=False)
class Setup:
    """What all requests share, so that it is made once."""

    weights: dict[str, Tensor]  # The weights are on the device.
    device: str
    kv_dtype: str
    threads: int
    query_block: int
    history_tokens: int
    max_batch_tokens: int
    folder: Path  # The folder holds the engines' files, and must outlive them.

    @property
    def config(self) -> dict[str, Any]:
        return DEFAULT_CONFIG | {"dtype": self.kv_dtype}


@dataclass
class Job:
    """One request to the default model, with or without its history's K and V."""

    setup: Setup
    batch: Batch  # The ids are in host memory.
    cached: bool

    def model(self, dtype: str) -> Model:
        weights = {name: t.to(DTYPES[dtype]) for name, t in self.setup.weights.items()}
        return Model(self.setup.config, weights, self.setup.query_block)

    def cache(self, model: Model) -> list[tuple[Tensor, Tensor]] | None:
        if not self.cached:
            return None
        return [(k.contiguous(), v.contiguous()) for k, v in model.forward(self.on_device)[1]]

    @functools.cached_property
    def on_device(self) -> Batch:
        return Batch(*(ids.to(self.setup.device) for ids in vars(self.batch).values()))

    def on_gpu(self, forward: Callable[[Batch], Tensor], graphed: bool) -> Run:
        """Wraps `forward` in one copy of the ids that it reads, and one of the logits."""
        fields = vars(self.batch)
        sent = {
            name: ids for name, ids in fields.items() if name == "candidates" or not self.cached
        }
        host_ids = torch.cat(list(sent.values()), dim=1).pin_memory()
        gpu_ids = host_ids.cuda()
        views = torch.split(gpu_ids, [ids.shape[1] for ids in sent.values()], dim=1)
        batch = Batch(**(fields | dict(zip(sent, views, strict=True))))
        graph, logits = capture(lambda: forward(batch)) if graphed else (None, forward(batch))
        host_logits = torch.empty(logits.shape, dtype=logits.dtype).pin_memory()

        # This closure holds `forward`, and so the weights and the cache that the graph reads.
        def run() -> Tensor:
            gpu_ids.copy_(host_ids, non_blocking=True)
            if graph is None:
                return host_logits.copy_(forward(batch))
            graph.replay()
            return host_logits.copy_(logits)

        return run

    @functools.cached_property
    def exported(self) -> tuple[Path, dict[str, Tensor]]:
        """An ONNX file for this request's shape, and its inputs. K and V are among those."""
        model, batch = self.model("fp32"), self.batch
        inputs = {"candidates": batch.candidates}
        if cache := self.cache(model):
            for layer, (k, v) in enumerate(cache):
                inputs |= {f"k{layer}": k, f"v{layer}": v}
        else:
            inputs |= {"items": batch.items, "actions": batch.actions}

        class Graph(torch.nn.Module):
            def forward(self, candidates: Tensor, *rest: Tensor) -> Tensor:
                if not cache:
                    return model.forward(Batch(rest[0], rest[1], candidates))[0]
                request = Batch(batch.items, batch.actions, candidates)
                return model.forward(request, list(zip(rest[::2], rest[1::2], strict=True)))[0]

        path = Path(tempfile.mkdtemp(dir=self.setup.folder)) / "model.onnx"
        with contextlib.redirect_stdout(sys.stderr):
            torch.onnx.export(
                Graph().eval(),
                tuple(inputs.values()),
                path,
                input_names=list(inputs),
                verbose=False,
            )
        return path, inputs


def pytorch(job: Job, dtype: str, graphed: bool = False) -> Run:
    model = job.model(dtype)
    cache = job.cache(model)
    if job.setup.device == "cpu":
        return lambda: model.forward(job.batch, cache)[0]
    return job.on_gpu(lambda batch: model.forward(batch, cache)[0], graphed)


def fused(job: Job, dtype: str) -> Run:
    from triton_attention import FusedModel

    model = FusedModel(job.model(dtype))
    cache = [kv.contiguous() for kv in model.forward(job.on_device)[1]] if job.cached else None
    return job.on_gpu(lambda batch: model.forward(batch, cache)[0], graphed=True)


def fused_attention_figures(job: Job, dtype: str) -> dict[str, Any]:
    """Describes one layer's attention kernel. Masked pairs do not count towards its rate."""
    from triton_attention import WIDTH, tune

    (users, candidates), history = job.batch.candidates.shape, job.setup.history_tokens
    live = 0 if job.cached else history
    best = tune(users, live + candidates, history - live, history, DTYPES[dtype])
    flop = users * (candidates * history + live * (live + 1) // 2) * 4 * WIDTH.value
    return asdict(best) | {"tflop_per_s": flop / best.attention_us / 1e6 if flop else 0.0}


def onnx_runtime(job: Job, _: str) -> Run:
    import onnxruntime

    path, inputs = job.exported
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.setup.threads
    # Its threads spin between operators as usual, but not into the next engine's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    arrays = {name: t.numpy() for name, t in inputs.items()}
    return lambda: session.run(None, arrays)[0]


def open_vino(job: Job, dtype: str) -> Run:
    import openvino

    path, inputs = job.exported
    core = openvino.Core()
    # K and V wait in the type of the arithmetic, and are not copied.
    ports = openvino.preprocess.PrePostProcessor(core.read_model(path))
    tensors = {}
    for name, t in inputs.items():
        if dtype == "bf16" and t.is_floating_point():
            ports.input(name).tensor().set_element_type(openvino.Type.bf16)
            tensors[name] = openvino.Tensor(openvino.Type.bf16, list(t.shape))
            tensors[name].data.view("int16")[:] = t.bfloat16().view(torch.int16).numpy()
        else:
            tensors[name] = openvino.Tensor(t.numpy())
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if dtype == "bf16" else "f32",
        "INFERENCE_NUM_THREADS": job.setup.threads,
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,  # It would pin the thread that the others run on too.
    }
    request = core.compile_model(ports.build(), "CPU", settings).create_infer_request()
    for name, tensor in tensors.items():
        request.set_tensor(name, tensor)
    return lambda: request.infer()[0]


@functools.cache
def our_model(setup: Setup, cpu_math: str) -> Any:
    import reckv

    config = setup.config | {"max_seq_len": max(setup.history_tokens, 1)}
    if not (setup.folder / "config.json").exists():
        save_model(setup.folder, config, setup.weights)
    if setup.device == "cpu":
        return reckv.Model(setup.folder, device="cpu", threads=setup.threads, cpu_math=cpu_math)
    # Like the peers, RecKV reserves memory and graphs for one caller's largest batch.
    return reckv.Model(
        setup.folder, device="cuda", cuda_passes=1, max_batch_tokens=setup.max_batch_tokens
    )


def ours(job: Job, arithmetic: str) -> Run:
    import reckv

    model, tokens = our_model(job.setup, arithmetic), job.setup.history_tokens
    rows = zip(job.batch.items, job.batch.actions, job.batch.candidates, strict=True)
    requests = [
        {"user": user, "items": i.numpy(), "actions": a.numpy(), "candidates": c.numpy()}
        for user, (i, a, c) in enumerate(rows)
    ]
    forward = functools.partial(model.forward_nokvcache, requests)
    if job.cached:
        gib = len(requests) * (tokens + 32) * 16 * DTYPES[job.setup.kv_dtype].itemsize / 2**20
        cache = reckv.KvCache(model, gpu_cache_gb=gib, cpu_cache_gb=0, prefix_cache_min_tokens=0)
        forward = functools.partial(model.forward_with_kvcache, requests, cache)
        forward()
        if (reused := min(answer.tokens["gpu"] for answer in forward())) <= tokens - 32:
            raise RuntimeError(f"the gpu tier gave only {reused} of a history's {tokens} tokens")
    return lambda: torch.stack([torch.from_numpy(answer.logits) for answer in forward()])


ENGINES: dict[str, Callable[[Job, str], Run]] = {
    "reckv": ours,
    "torch": pytorch,
    "torch_graph": functools.partial(pytorch, graphed=True),
    "triton_graph": fused,
    "onnxruntime": onnx_runtime,
    "openvino": open_vino,
}
GPU_ENGINES = ("reckv", "torch", "torch_graph", "triton_graph")
# Each engine has the arithmetic that it offers. ONNX Runtime has no bf16 products on x86.
CPU_ENGINES = {
    "reckv": ("auto", "fp32"),
    "torch": ("fp32", "bf16"),
    "onnxruntime": ("fp32",),
    "openvino": ("fp32", "bf16"),
}
