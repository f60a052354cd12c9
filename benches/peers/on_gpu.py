"""Times the workloads on a GPU in mixed precision, beside PyTorch and llama.cpp, and prints a table in milliseconds.

PyTorch runs eagerly, under `torch.compile`, and compiled with the whole step captured as one CUDA graph. llama.cpp runs if
`llama-bench` and `llama-batched-bench`, built for this GPU, are on the path. A peer that fails leaves the others to go on.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from compare import build
from pretrained import llama_cpp
from workloads import VISION

OURS, LLAMA_CPP = "ours", "llama.cpp"
# The peer and the flags of `workloads.py`.
PYTORCH = {"PyTorch": ["torch"], "compiled": ["torch-compile"], "as a graph": ["torch-compile", "--graph"]}
COLUMNS = [OURS, *PYTORCH, LLAMA_CPP]


def timed(*command: str | Path) -> float:
    return float(subprocess.check_output(command, text=True).split()[-1])


def peers_for(workload: str) -> list[str]:
    """PyTorch has no quantized weights, and decodes far more slowly than llama.cpp."""
    peers = [] if "decode" in workload or workload.endswith(("_q4", "_q8")) else list(PYTORCH)
    program = "llama-batched-bench" if workload.rpartition("_b")[2].isdigit() else "llama-bench"
    if ("decode" in workload or "prompt" in workload) and shutil.which(program):
        peers.append(LLAMA_CPP)
    return peers


def time_of_peer(peer: str, workload: str, gpu: int, folder: Path) -> float:
    if peer == LLAMA_CPP:
        return llama_cpp(folder, workload, min(os.cpu_count() or 1, 8), gpu)[0]
    name, *flags = PYTORCH[peer]
    if workload.startswith(VISION):
        name += "-last"
    # PyTorch calls AMD's GPUs cuda too.
    script = Path(__file__).with_name("workloads.py")
    return timed(sys.executable, script, name, f"{workload}+mixed", "--device", f"cuda:{gpu}", *flags)


def row(workload: str, ours: str, device: str, folder: Path) -> list[str]:
    own = timed(ours, "--device", f"{device}+mixed", workload)
    cells, times = {OURS: f"{own:.3g}"}, []
    for peer in peers_for(workload):
        try:
            times.append(time_of_peer(peer, workload, int(device.partition(":")[2] or 0), folder))
            cells[peer] = f"{times[-1]:.3g}"
        except (subprocess.CalledProcessError, OSError, SystemExit) as error:
            print(f"{workload}, {peer}: {error}", file=sys.stderr)
            cells[peer] = "failed"
    return [f"`{workload}`", *(cells.get(column, "") for column in COLUMNS), f"{min(times) / own:.2f}" if times else ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", help="cuda:N or hip:N")
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--ours", help="a built `workloads` benchmark")
    options = parser.parse_args()
    ours = options.ours or build("--features", options.device.partition(":")[0])

    header = ["Workload", *COLUMNS, "Best peer / ours"]
    print("|", " | ".join(header), "|")
    print("|" + "---|" * len(header), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for workload in options.workloads:
            print("|", " | ".join(row(workload, ours, options.device, Path(folder))), "|", flush=True)


if __name__ == "__main__":
    main()
