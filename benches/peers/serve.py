"""Times 16 streaming clients of the example `serve`, with and without a schema, beside `decode_q8_b16`.

Usage: `python benches/peers/serve.py [--rounds N]`, which builds both for release. It needs no package.
The three take turns, round after round, so that a machine whose speed drifts treats them alike.
"""

import argparse
import http.client
import json
import os
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKLOAD = "decode_q8_b16"
# As in that workload, each client has a prompt of one token, and the cache is f16.
CLIENTS = 16
TOKENS = 64
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "about": {"type": "string"}},
    "required": ["name", "age", "about"],
    "additionalProperties": False,
}
# No reply can finish it, so that the batch stays full.
SCHEMA = {"type": "array", "items": PERSON, "minItems": 20}


def built(*target: str) -> str:
    command = ["cargo", "build", "--release", "--features", "server", "--message-format", "json-render-diagnostics", *target]
    lines = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    return [message["executable"] for message in map(json.loads, lines) if message.get("executable")][-1]


def workload_speed(workloads: str) -> float:
    output = subprocess.run([workloads, WORKLOAD], stdout=subprocess.PIPE, text=True, check=True).stdout
    return CLIENTS * 1000 / float(output.split()[-1])


def server_speed(port: int, settings: dict[str, Any]) -> float:
    """Tokens a second, as the median of a few runs. One thread plays all clients, so that they take little of the cores."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        connections = [http.client.HTTPConnection("127.0.0.1", port) for _ in range(CLIENTS)]
        for number, connection in enumerate(connections):
            body = {"prompt": [1000 + number], "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, **settings}
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        for connection in connections:
            events = connection.getresponse().read().split(b"data: ")
            connection.close()
            assert len(events) > 2 and json.loads(events[-2])["usage"]["completion_tokens"] == TOKENS, events[-2:]
        times.append(time.perf_counter() - start)
    return CLIENTS * TOKENS / statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--serve", help="the example, if it has been built")
    parser.add_argument("--workloads", help="the benchmark, if it has been built")
    options = parser.parse_args()
    serve, workloads = options.serve or built("--example", "serve"), options.workloads or built("--bench", "workloads")

    command = [serve, "--model", MODEL, "--weights", "q8_0", "--cache", "f16", "--port", "0"]
    environment = {name: value for name, value in os.environ.items() if name != "SHAPEWISE_API_KEY"}
    guided = {"response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}}
    rounds = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            assert server.stdout
            port = int(server.stdout.readline().rsplit(":", 1)[1])
            print(f"tokens a second: {WORKLOAD}, serve, serve with a schema")
            for _ in range(options.rounds):
                rounds.append([workload_speed(workloads), server_speed(port, {}), server_speed(port, guided)])
                print(*(f"{speed:.0f}" for speed in rounds[-1]), flush=True)
        finally:
            server.kill()
    for name, ours, base in [(f"serve / {WORKLOAD}", 1, 0), (f"schema / {WORKLOAD}", 2, 0), ("schema / serve", 2, 1)]:
        print(f"{name}: {statistics.median(speeds[ours] / speeds[base] for speeds in rounds):.3f}")


if __name__ == "__main__":
    main()
