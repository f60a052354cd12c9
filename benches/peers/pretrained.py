"""Times the pretrained workloads beside llama.cpp and PyTorch, in turns, and prints each one's best round.

`llama-bench` and `llama-batched-bench` must be on the path, built for this CPU with `-DGGML_NATIVE=ON`: a generic build
is several times slower. They get random weights in the workload's sizes, all of the workload's type.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from compare import build

TYPES = {"f32": "F32", "bf16": "BF16", "q8": "Q8_0", "q4": "Q4_0"}
# Those with blocks of 256 fit only the widths of `llama1b_`.
OTHER_TYPES = ["Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "MXFP4", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]
TYPES |= {name.lower().replace("_", ""): name for name in OTHER_TYPES}
# The vocabulary, the width, the MLP's features, the layers, the heads and the key heads.
SMOLLM2 = (49152, 576, 1536, 30, 9, 3)
LLAMA_1B = (128256, 2048, 8192, 16, 32, 8)
DECODED = 64
STANDARD = ["decode_f32", "decode_bf16", "decode_q8", "decode_q4", "decode_q8_b16", "llama1b_decode_q4"]
STANDARD += ["prompt_256", "prompt_256_q8", "prompt_256_q4", "lora_128"]

# Milliseconds, and the peak resident megabytes.
Measure = tuple[float, float]


def write_gguf(path: Path, sizes: tuple[int, ...], kind: str) -> None:
    """Only time is compared, so it has no tokenizer."""
    vocabulary, width, hidden, layers, heads, key_heads = sizes
    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    fields = {"vocab_size": vocabulary, "embedding_length": width, "feed_forward_length": hidden, "block_count": layers}
    for name, size in (fields | {"head_count": heads, "head_count_kv": key_heads, "context_length": 8192}).items():
        getattr(writer, f"add_{name}")(size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    stored, keys = gguf.GGMLQuantizationType[TYPES[kind]], width // heads * key_heads

    def matrix(rows: int, cols: int) -> Any:
        if stored.name.endswith("_K") or stored.name.startswith("IQ"):
            # Python cannot quantize to these. Any two such bytes are a small f16, and so a harmless scale.
            values, size = gguf.GGML_QUANT_SIZES[stored]
            return rng.integers(0x10, 0x18, (rows, cols // values * size), np.uint8)
        return gguf.quants.quantize(rng.standard_normal((rows, cols), np.float32) / np.float32(cols**0.5), stored)

    writer.add_tensor("token_embd.weight", matrix(vocabulary, width), raw_dtype=stored)
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    shapes = {"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width), "attn_output": (width, width)}
    shapes |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    matrices = {name: matrix(*shape) for name, shape in shapes.items()}
    for layer in range(layers):
        for name, values in matrices.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", values, raw_dtype=stored)
        for name in ["attn_norm", "ffn_norm"]:
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(width, np.float32))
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


def gguf_for(workload: str, folder: Path) -> Path:
    words = workload.split("_")
    kind = next((kind for kind in TYPES if kind in words), "f32")
    path = folder / f"{'llama1b' if 'llama1b' in words else 'smollm2'}-{kind}.gguf"
    if not path.exists():
        write_gguf(path, LLAMA_1B if "llama1b" in words else SMOLLM2, kind)
    return path


def llama_cpp(folder: Path, workload: str, threads: int, gpu: int | None = None) -> Measure:
    """The better of its two kinds of attention. A GPU may also read a prompt in one pass."""
    model, words = gguf_for(workload, folder), workload.removeprefix("llama1b_").split("_")
    place = f"-t {threads}" if gpu is None else f"-t {threads} -ngl 99 -sm none -mg {gpu}"
    if words[0] == "decode" and len(words) == 3:
        flags = f"{place} -c 8192 -npp 1 -ntg {DECODED} -npl {words[2][1:]} --output-format jsonl".split()
        runs = [run("llama-batched-bench", "-m", model, *flags, "-fa", flash) for flash in ["off", "on"]]
        return min((json.loads(printed[printed.index("{") :])["t_tg"] * 1e3 / DECODED, peak) for printed, peak in runs)
    prompt, tokens = (0, DECODED) if words[0] == "decode" else (int(words[1]), 0)
    flags = f"{place} -p {prompt} -n {tokens} -fa 0,1 -r 3 -o json".split()
    if gpu is not None and prompt:
        flags += ["-ub", f"512,{prompt}"]
    printed, megabytes = run("llama-bench", "-m", model, *flags)
    return min(statistics.median(result["samples_ns"]) for result in json.loads(printed)) / 1e6 / max(tokens, 1), megabytes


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
        is_llama = "decode" in workload or "prompt" in workload
        own, peer, *reading = best(
            lambda: workload_of(ours, workload),
            lambda: llama_cpp(folder, workload, options.threads) if is_llama else workload_of(*python, "torch", workload),
            *([gigabyte] if "decode" in workload else []),
        )
        name = "llama.cpp" if is_llama else "PyTorch"
        line = f"{workload}: ours {own[0]:.1f} ms, {name} {peer[0]:.1f} ms, {peer[0] / own[0]:.2f}x"
        for milliseconds, _ in reading:
            share = gguf_for(workload, folder).stat().st_size / 1e9 * milliseconds / own[0]
            line += f"; {share:.0%} of the read bandwidth of {1e3 / milliseconds:.1f} GB/s"
        return line + (f"; {own[1]:.0f} MB against {peer[1]:.0f} MB" if workload.startswith("lora") else "")

    with tempfile.TemporaryDirectory() as folder:
        for workload in options.workloads:
            print(compare(workload, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
