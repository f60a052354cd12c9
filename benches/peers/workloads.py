"""The standard workloads in other frameworks: `workloads.py PEER NAME...` prints `NAME MEDIAN_MS` for each.

With no names it reads them from its input, one to a line, and builds each workload only once.
Each peer gets its best known settings. `openblas` is NumPy's, and `-last` keeps the channels of images last.
`OMP_NUM_THREADS` sets the threads. For PyTorch, `--device cuda` chooses a GPU, `--graph` captures each whole run as a
CUDA graph, and `+mixed` after the name of a language, image or embedding model asks for autocast.
"""

import argparse
import functools
import importlib
import statistics
import sys
import time
from collections.abc import Callable

Run = Callable[[], object]

PEERS = ["torch", "torch-last", "torch-compile", "torch-compile-last", "jax", "openblas", "onnxruntime"]
VISION = ("resnet18", "mobilenet", "unet")
EXPERTS = ("moe_train", "topk")
SCIENCE = ("fft", "cholesky")
TRANSFORMERS = ("lora", "llama1b", "minilm")

WARM_UP_SECONDS = 0.5
MEASURED_SECONDS = 3.0

VOCAB, CONTEXT, WIDTH, HEADS, HIDDEN, LAYERS = 256, 128, 192, 6, 768, 4


def times(run: Run, seconds: float) -> list[float]:
    measured: list[float] = []
    started = time.perf_counter()
    while len(measured) < 3 or time.perf_counter() - started < seconds:
        before = time.perf_counter()
        run()
        measured.append(time.perf_counter() - before)
    return measured


@functools.cache
def workload(peer: str, name: str, device: str | None, as_graph: bool) -> Run:
    name, mixed, _ = name.partition("+mixed")
    kind, _, text = name.removesuffix("_nodrop").removesuffix("_bf16").rpartition("_")
    arguments: list[float] = [int(size) for size in text.lstrip("be").split("x")]
    if kind == "tiny_lm":
        arguments.append(0.0 if name.endswith("_nodrop") else 0.1)
    if kind.startswith(VISION):
        build = functools.partial(importlib.import_module("vision").workload, peer, kind, *arguments, mixed=bool(mixed))
    elif kind == "nanochat_train":
        pretraining = importlib.import_module("nanochat").nanochat_train
        build = functools.partial(pretraining, *arguments, compiled=peer.endswith("-compile"), mixed=bool(mixed))
    elif kind in EXPERTS:
        compiled = peer.endswith("-compile")
        build = functools.partial(importlib.import_module("experts").workload, kind, *arguments, compiled, bool(mixed))
    elif kind.startswith(("ctc", "scan")):
        build = functools.partial(getattr(importlib.import_module("sequences"), kind), *arguments)
    elif kind in SCIENCE:
        build = functools.partial(getattr(importlib.import_module("science"), kind), *arguments)
    elif kind == "minilm" and peer == "onnxruntime":
        build = functools.partial(importlib.import_module("encoder").workload, *arguments)
    else:
        library = "transformers" if kind.startswith(TRANSFORMERS) else peer.removesuffix("-compile")
        framework = importlib.import_module("on_" + library)
        options = {"compiled": True} if peer.endswith("-compile") else {}
        options |= {"mixed": True} if mixed else {}
        build = functools.partial(getattr(framework, kind), *arguments, **options)
    run: Run = importlib.import_module("on_torch").on_device(device, build, as_graph) if device else build()
    times(run, 0.0)  # Whatever compiles does so here.
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device")
    parser.add_argument("--graph", action="store_true")
    options = parser.parse_args()
    if options.device and not options.peer.startswith("torch"):
        parser.error("only PyTorch takes --device")
    if options.graph and not (options.device or "").startswith("cuda"):
        parser.error("--graph needs --device cuda")
    for name in options.names or (line.strip() for line in sys.stdin):
        run = workload(options.peer, name, options.device, options.graph)
        times(run, WARM_UP_SECONDS)
        print(f"{name} {statistics.median(times(run, MEASURED_SECONDS)) * 1e3:.5f}", flush=True)


if __name__ == "__main__":
    main()
