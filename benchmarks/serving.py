"""`dapt serve` under load, on loopback: python -m benchmarks.serving --help"""

import asyncio
import json
import multiprocessing
import random
import re
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import typer

import dapt
from benchmarks import machine, predictors
from benchmarks.inference import read_examples

app = typer.Typer()
CLIENT_COUNT = 32
MALFORMED_BODIES = [
    b'{"inputs": ["',
    b'{"inputs": [1, null]}',
    b'{"inputs": ["\\ud800"]}',
    b"\xff\xfe\x00",
    b"[" * 5000,
    json.dumps({"inputs": ["好"] * 300}).encode(),
    json.dumps({"inputs": ["a" * (1 << 20)]}).encode(),
]
CheckResponse = Callable[[bytes, int, bytes], None]


@contextmanager
def start_dapt_server(model: Path) -> Iterator[tuple[int, psutil.Popen]]:
    """Yield the port and the process."""
    command = [sys.executable, "-m", "dapt", "serve", str(model), "--port", "0"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            matches = (re.match(r"Serving on .*:(\d+)", line) for line in process.stderr)
            yield int(next(filter(None, matches))[1]), process
        finally:
            process.terminate()


def run_pipeline_server(model: Path, listener: socket.socket) -> None:
    """The usual deployment: an endpoint that calls the transformers pipeline."""
    import fastapi
    import uvicorn

    predict = predictors.build_transformers_pipeline(dapt.load(model), model)
    server = fastapi.FastAPI()

    @server.post("/predict")
    async def predict_labels(body: dict[str, Any]) -> dict[str, Any]:
        return {"results": predict(body["inputs"])}

    uvicorn.Server(uvicorn.Config(server, log_level="warning")).run([listener])


def send_requests(port: int, path: str, bodies: Iterator[bytes], check: CheckResponse) -> float:
    """Return the seconds that the clients take. An HTTP library would slow the server down."""

    async def run_client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
        for body in bodies:
            writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            headers = await reader.readuntil(b"\r\n\r\n")
            length = int(re.search(rb"content-length: (\d+)", headers)[1])
            check(body, int(headers[9:12]), await reader.readexactly(length))
        writer.close()

    async def run_clients() -> None:
        await asyncio.gather(*(run_client() for _ in range(CLIENT_COUNT)))

    started = time.perf_counter()
    asyncio.run(run_clients())
    return time.perf_counter() - started


@app.command()
def throughput(model: Path, export: Path, file: Path, count: int = 1000) -> None:
    """A classifier and its export, with one input in each request."""
    inputs = [example for example, _ in read_examples(dapt.load(export), file)[:count]]
    bodies = [json.dumps({"inputs": [example]}).encode() for example in inputs]

    def check_response(_: bytes, status: int, content: bytes) -> None:
        assert status == 200, content

    def measure_server(port: int) -> float:
        send_requests(port, "/predict", iter(bodies[:64]), check_response)
        return send_requests(port, "/predict", iter(bodies), check_response)

    seconds = {}
    for name, path in {"torch": model, "export": export}.items():
        with start_dapt_server(path) as (port, _):
            seconds[f"dapt serve, {name}"] = measure_server(port)
        (predictor := dapt.load(path)).predict(inputs[:64])
        seconds[f"Batch predict, {name}"] = machine.time_call(predictor.predict, inputs)[0]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        context = multiprocessing.get_context("spawn")
        peer = context.Process(target=run_pipeline_server, args=(model, listener), daemon=True)
        peer.start()
        seconds["FastAPI and the pipeline"] = measure_server(listener.getsockname()[1])
        peer.terminate()
    rows = ([name, f"{len(inputs) / value:.1f}"] for name, value in seconds.items())
    machine.print_table(["Set-up", "Inputs/s"], rows)


@app.command()
def soak(model: Path, count: int = 100_000) -> None:
    """A punctuation model, whose result shows whose request it answers. A tenth are invalid."""
    rng, statuses, megabytes = random.Random(0), Counter[int](), []

    def generate_bodies() -> Iterator[bytes]:
        for index in range(count):
            if index % (count // 10) == count // 10 - 1:
                megabytes.append(round(process.memory_info().rss / 1e6))
            text = f"房子{index}还有吗" + "车位很好" * rng.randrange(8)
            body = json.dumps({"inputs": [text]}).encode()
            yield rng.choice(MALFORMED_BODIES) if rng.random() < 0.1 else body

    def check_response(body: bytes, status: int, content: bytes) -> None:
        statuses[status] += 1
        assert (status == 200) != (body in MALFORMED_BODIES), (status, content)
        if status == 200:
            (text,), (result,) = json.loads(body)["inputs"], json.loads(content)["results"]
            assert re.sub(r"\W", "", result) == text, (text, result)

    with start_dapt_server(model) as (port, process):
        seconds = send_requests(port, "/punctuate", generate_bodies(), check_response)
    print(f"{count / seconds:.0f} requests/s. Statuses: {dict(statuses)}. MB by tenth: {megabytes}")


if __name__ == "__main__":
    app()
