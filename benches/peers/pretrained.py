"""Times the pretrained workloads beside llama.cpp and PyTorch, in turns, and prints each one's best round.

`llama-bench` must be on the path, built for this CPU with `-DGGML_NATIVE=ON`: a generic build is several times slower.
It gets SmolLM2-135M, converted here to each weight type.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
from compare import build
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TYPES = {"f32": gguf.GGMLQuantizationType.F32, "bf16": gguf.GGMLQuantizationType.BF16, "q8": gguf.GGMLQuantizationType.Q8_0}
BYTES_PER_WEIGHT = {"f32": 4, "bf16": 2, "q8": 34 / 32}
WEIGHTS = 134_515_008
STANDARD = ["decode_f32", "decode_bf16", "decode_q8", "prompt_256", "prompt_256_q8", "lora_128"]

# Milliseconds, and the peak resident megabytes.
Measure = tuple[float, float]


def write_gguf(path: Path, kind: str) -> None:
    """Only time is compared, so it has no tokenizer, and the rotary pairs keep their order."""
    writer, names = gguf.GGUFWriter(path, "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 30)
    sizes = {"block_count": 30, "context_length": 8192, "embedding_length": 576, "feed_forward_length": 1536}
    for name, size in (sizes | {"vocab_size": 49152, "head_count": 9, "head_count_kv": 3}).items():
        getattr(writer, f"add_{name}")(size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    for name, tensor in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        values, stored = np.asarray(tensor.float()), TYPES[kind if tensor.ndim == 2 else "f32"]
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quants.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(*command: str | Path) -> tuple[str, float]:
    """What it prints, and its peak resident megabytes. GNU time starts it, since a child inherits its parent's peak."""
    done = subprocess.run(["time", "--format=%M", *command], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"error: {command[0]} failed:\n{done.stderr}")
    return done.stdout, int(done.stderr.split()[-1]) / 1024


def workload_of(*command: str | Path) -> Measure:
    printed, megabytes = run(*command)
    return float(printed.split()[1]), megabytes


def llama_cpp(folder: Path, workload: str, threads: int) -> Measure:
    kind = next((kind for kind in TYPES if workload.endswith(kind)), "f32")
    if not (folder / kind).exists():
        write_gguf(folder / kind, kind)
    prompt, tokens = (0, 64) if workload.startswith("decode") else (int(workload.split("_")[1]), 0)
    flags = f"-t {threads} -p {prompt} -n {tokens} -fa 0,1 -r 1 -o json".split()
    printed, megabytes = run("llama-bench", "-m", folder / kind, *flags)
    return min(result["avg_ns"] for result in json.loads(printed)) / 1e6 / max(tokens, 1), megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=STANDARD)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--ours", help="a built `workloads` benchmark")
    options = parser.parse_args()
    os.environ.update(dict.fromkeys(["RAYON_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(options.threads)))
    ours, python = options.ours or build(), [sys.executable, str(Path(__file__).with_name("workloads.py"))]

    def best(*contenders: Callable[[], Measure]) -> list[Measure]:
        rounds = [[contender() for contender in contenders] for _ in range(options.rounds)]
        return [min(measures) for measures in zip(*rounds, strict=True)]

    def gigabyte() -> Measure:
        """The time to read one, by the faster of a plain read and OpenBLAS."""
        plain, gemv = workload_of(ours, "read_512"), workload_of(*python, "openblas", "gemm_1x768x50257")
        return min(plain[0] / (512 * 2**20), gemv[0] / (768 * 50257 * 4)) * 1e9, 0.0

    def compare(workload: str, folder: Path) -> str:
        is_llama = workload.startswith(("decode", "prompt"))
        own, peer, *reading = best(
            lambda: workload_of(ours, workload),
            lambda: llama_cpp(folder, workload, options.threads) if is_llama else workload_of(*python, "torch", workload),
            *([gigabyte] if workload.startswith("decode") else []),
        )
        name = "llama.cpp" if is_llama else "PyTorch"
        line = f"{workload}: ours {own[0]:.1f} ms, {name} {peer[0]:.1f} ms, {peer[0] / own[0]:.2f}x"
        for milliseconds, _ in reading:
            share = WEIGHTS * BYTES_PER_WEIGHT[workload.split("_")[1]] / 1e9 * milliseconds / own[0]
            line += f"; {share:.0%} of the read bandwidth of {1e3 / milliseconds:.1f} GB/s"
        return line + (f"; {own[1]:.0f} MB against {peer[1]:.0f} MB" if workload.startswith("lora") else "")

    with tempfile.TemporaryDirectory() as folder:
        for workload in options.workloads:
            print(compare(workload, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
