"""A `serve` process on a free port of this machine."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import openai

# Only a failing check waits this long.
PATIENCE = 600


class Server:
    def __init__(self, process: subprocess.Popen[str], url: str, key: str | None) -> None:
        self.process = process
        self.url = url
        http = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key=key or "none", max_retries=0, timeout=PATIENCE, http_client=http
        )

    def health(self) -> dict[str, int]:
        return self.client.get(f"{self.url}/health", cast_to=dict[str, int])

    def wait_until(self, condition: Callable[[dict[str, int]], bool]) -> dict[str, int]:
        deadline = time.monotonic() + PATIENCE
        while not condition(health := self.health()):
            assert time.monotonic() < deadline, health
            time.sleep(0.02)
        return health

    def wait_until_idle(self, places: int) -> dict[str, int]:
        return self.wait_until(lambda health: health["running"] + health["waiting"] == 0 and health["free_places"] == places)

    def send(self, path: str, body: dict[str, Any]) -> socket.socket:
        """Posts a request, and leaves it to the caller whether to read the answer."""
        data = json.dumps(body).encode()
        head = f"POST /v1/{path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
        connection = socket.create_connection(("127.0.0.1", int(self.url.rsplit(":", 1)[1])), timeout=PATIENCE)
        connection.sendall(head.encode() + b"\r\n\r\n" + data)
        return connection

    def resident_mib(self) -> float:
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE") / 2**20


@contextmanager
def serve(binary: Path, *flags: str, key: str | None = None) -> Iterator[Server]:
    environment = {name: value for name, value in os.environ.items() if name != "SHAPEWISE_API_KEY"}
    if key:
        environment["SHAPEWISE_API_KEY"] = key
    with subprocess.Popen([binary, "--port", "0", *flags], stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert process.stdout
            line = process.stdout.readline()
            assert line.startswith("listening on http://127.0.0.1:"), line
            yield Server(process, line.split()[-1], key)
            process.terminate()
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
