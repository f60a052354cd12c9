"""Times the workloads beside PyTorch, JAX, ONNX Runtime and OpenBLAS, and writes a CSV and a chart.

The frameworks take turns, round after round, so that a machine whose speed drifts treats them alike.
`+mixed` after the name of a language model compares mixed precision with PyTorch's autocast.
"""

import argparse
import csv
import json
import os
import platform
import statistics
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from matplotlib.figure import Figure
from workloads import EXPERTS, PEERS, SCIENCE, VISION

OURS = "shapewise"
EAGER = "shapewise-eager"
STEPS = ["tiny_lm_b1", "tiny_lm_b16", "tiny_lm_b16_nodrop", "mlp_b64", "chain_2048"]
PRODUCTS = ["64x64x64", "256x256x256", "1024x1024x1024", "2048x2048x2048", "2048x192x768", "192x2048x768", "1x768x50257"]
NETWORKS = ["resnet18_train_b8", "mobilenet_train_b8", "unet_train_b8", "resnet18_b1", "mobilenet_b1"]
RESEARCH = ["lstm_train_b32", "per_example_b128", "nanochat_train_b8", "moe_train_e4", "moe_train_e32", "topk_8"]
PACKAGES = {peer: "numpy" if peer == "openblas" else peer.partition("-")[0] for peer in PEERS}

# Milliseconds, by workload and framework, one for each round.
Times = dict[str, dict[str, list[float]]]


def peers_for(workload: str) -> list[str]:
    if workload.startswith("minilm"):
        return ["onnxruntime"]
    if workload.startswith(EXPERTS):
        return ["torch", "torch-compile"]
    if workload.startswith(("ctc", "scan", *SCIENCE)):  # `torch.compile` calls the same kernels, and unrolls a loop.
        return ["torch"]
    if workload.startswith(VISION):
        return [peer for peer in PEERS if peer.startswith("torch")] if "_train" in workload else ["torch-last", "onnxruntime"]
    if workload.startswith(("lstm", "per_example", "gpt2", "nanochat")) or workload.endswith("+mixed"):
        return ["torch", "torch-compile"]
    return ["torch", "openblas" if workload.startswith("gemm") else "torch-compile", "jax"]


def ours_for(workload: str) -> list[str]:
    return [OURS, EAGER] if workload.startswith(("tiny_lm", "mlp")) else [OURS]


def build(*flags: str) -> str:
    command = ["cargo", "bench", "--bench", "workloads", "--no-run", "--message-format=json-render-diagnostics", *flags]
    messages = map(json.loads, subprocess.check_output(command, text=True).splitlines())
    return next(str(m["executable"]) for m in messages if m.get("executable") and m["target"]["name"] == "workloads")


def measure(workloads: list[str], rounds: int, threads: int) -> Times:
    ours = build(*(["--features", "linalg"] if any(name.startswith("cholesky") for name in workloads) else []))
    if hasattr(os, "sched_setaffinity"):  # JAX takes its number of threads from this alone.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    os.environ.update(dict.fromkeys(["RAYON_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(threads)))
    os.environ["JAX_PLATFORMS"] = "cpu"
    script = str(Path(__file__).with_name("workloads.py"))
    pipe = subprocess.PIPE
    peers = {peer: subprocess.Popen([sys.executable, script, peer], stdin=pipe, stdout=pipe, text=True) for peer in PACKAGES}

    def once(framework: str, workload: str) -> float:
        if framework not in PEERS:
            name, plus, precision = workload.partition("+")
            command = [ours, "--device", f"cpu{plus}{precision}", name + ("_eager" if framework == EAGER else "")]
            return float(subprocess.check_output(command, text=True).split()[1])
        process = peers[framework]
        assert process.stdin and process.stdout
        print(workload, file=process.stdin, flush=True)
        answer = process.stdout.readline().split()
        if not answer:
            raise SystemExit(f"error: {framework} failed on {workload}")
        return float(answer[1])

    times: Times = {name: {framework: [] for framework in ours_for(name) + peers_for(name)} for name in workloads}
    for workload, by_framework in times.items():
        for _ in range(rounds):
            for framework, measured in by_framework.items():
                measured.append(once(framework, workload))
        print(workload, *(f"{framework} {min(ms):.4g}" for framework, ms in by_framework.items()), sep="  ", flush=True)
    for process in peers.values():
        process.communicate()
    return times


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    simd = [flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in fields.get("flags", "").split()]
    return " ".join([fields["model name"], "family", fields.get("cpu family", "?"), "model", fields.get("model", "?"), *simd])


def speedup(by_framework: dict[str, list[float]]) -> float:
    """The fastest peer's best time over ours. Noise only ever adds time, so the best round counts."""
    return min(min(ms) for framework, ms in by_framework.items() if framework in PEERS) / min(by_framework[OURS])


def write_csv(path: Path, times: Times, threads: int) -> None:
    rustc = subprocess.check_output(["rustc", "--version"], text=True).split()[1]
    versions = {peer: f"{package} {version(package)}" for peer, package in PACKAGES.items()}
    versions |= dict.fromkeys([OURS, EAGER], f"rustc {rustc}")
    host = [threads, processor(), platform.system()]
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["workload", "framework", "best_ms", "rounds_ms", "over_ours", "version", "threads", "cpu", "system"])
        for workload, by_framework in times.items():
            for framework, ms in by_framework.items():
                ratio = f"{min(ms) / min(by_framework[OURS]):.2f}"
                writer.writerow([workload, framework, min(ms), " ".join(map(str, ms)), ratio, versions[framework], *host])


def write_chart(path: Path, times: Times, threads: int) -> None:
    figure = Figure(figsize=(8, 1.2 + 0.32 * len(times)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(times), [speedup(by_framework) for by_framework in times.values()]), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set(xlabel="time of the fastest peer / ours", title=f"{processor()}, {threads} threads")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/compare", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=STEPS + NETWORKS + RESEARCH + [f"gemm_{sizes}" for sizes in PRODUCTS])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("target/comparison"), help="gets .csv and .svg added")
    options = parser.parse_args()

    times = measure(options.workloads, options.rounds, options.threads)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    write_csv(options.output.with_suffix(".csv"), times, options.threads)
    write_chart(options.output.with_suffix(".svg"), times, options.threads)
    for workload, by_framework in times.items():
        print(f"{workload}: fastest peer / ours = {speedup(by_framework):.2f}")
    if products := [speedup(by_framework) for workload, by_framework in times.items() if workload.startswith("gemm")]:
        print(f"gemm, geometric mean: {statistics.geometric_mean(products):.2f}")


if __name__ == "__main__":
    main()
