"""`dapt serve`, as a real process on loopback."""

import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import pytest
from more_itertools import sliced
from websockets import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

import dapt
from tests.factories import CHAT
from tests.runs import assert_nested_close, run_python
from tests.serving.conftest import start_server

pytestmark = pytest.mark.xdist_group("server")
API_KEY = "s3cret-key"
AUTHORIZATION = {"Authorization": f"Bearer {API_KEY}"}


@pytest.fixture(scope="module")
def client(served_models, tmp_path_factory):
    models = (f"{name}={path}" for name, path in served_models.items())
    limits = "--max-inputs", 20, "--max-body-bytes", 20_000
    log_path = tmp_path_factory.mktemp("server") / "log.txt"
    with (
        start_server(*models, *limits, log_path=log_path, DAPT_API_KEY=API_KEY) as (_, url),
        httpx.Client(base_url=url, headers=AUTHORIZATION, timeout=60, trust_env=False) as client,
    ):
        yield client
    log = log_path.read_text("utf-8")
    assert "Traceback" not in log and not any(text in log for text in CHAT)


def read_metric(client, name):
    return float(re.search(rf"^{re.escape(name)} (.+)", client.get("/metrics").text, re.M)[1])


def test_concurrent_requests_share_batches_and_get_their_own_results(client, served_models):
    predictors = {name: dapt.load(path) for name, path in served_models.items()}
    cases = []
    for index, text in enumerate(CHAT[:40]):
        texts, dialogue = (
            CHAT[index : index + index % 3],
            {"query": text, "replies": CHAT[: index % 4]},
        )
        pairs = [dialogue, [text, "房子很好"], {"query1": "好", "query2": text, "id": index}]
        cases += [
            ("predict", {"model": "match", "inputs": pairs}, predictors["match"].predict(pairs)),
            ("predict", {"model": "match", "inputs": [text]}, None),
            ("predict", {"model": "names", "inputs": texts}, predictors["names"].predict(texts)),
            ("punctuate", {"inputs": texts}, predictors["marks"].punctuate(texts)),
            ("search", {"inputs": texts, "top_k": 1}, predictors["faq"].search_intents(texts, 1)),
            ("embed", {"inputs": texts}, predictors["faq"].embed_texts(texts).tolist()),
        ]
    with ThreadPoolExecutor(48) as executor:
        responses = list(executor.map(lambda case: client.post(case[0], json=case[1]), cases))
    for response, (*_, expected) in zip(responses, cases, strict=True):
        if expected is None:
            assert response.status_code == 422
            assert "needs pairs or dialogues" in response.json()["detail"]
        else:
            assert_nested_close(response.json(), {"results": expected}, 1e-3)
    assert read_metric(client, 'dapt_requests_total{endpoint="/predict",status="422"}') >= 40
    assert read_metric(client, "dapt_batch_requests_sum") > read_metric(
        client, "dapt_batch_requests_count"
    )


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/predict", {"inputs": ["好"]}, 422, "one of: match, names"),
        ("/predict", {"inputs": ["好"], "model": "marks"}, 404, "names no model"),
        ("/punctuate", {"inputs": ["好"] * 21}, 413, "the limit is 20"),
        ("/punctuate", {"inputs": ["a" * 20_000]}, 413, "Too Large"),
        ("/punctuate", {"inputs": "好"}, 422, "body.inputs"),
        ("/punctuate", {"inputs": ["\ud800"]}, 422, "surrogate"),
        ("/search", {"inputs": [], "\ud800": 1}, 422, "body"),
        ("/search", {"inputs": [], "model": "\ud800"}, 404, "names no model"),
        ("/predict", {"inputs": [{"\ud800": 1, "b": 2}], "model": "match"}, 422, "detail"),
    ],
)
def test_invalid_request_gets_its_status(path, body, status, message, client):
    headers = {"Content-Type": "application/json"}
    response = client.post(path, content=json.dumps(body), headers=headers)
    assert (response.status_code, message in response.text) == (status, True), response.text


def test_chunked_body_is_limited(client):
    chunks = (b" " * 1000 for _ in range(30))
    assert client.post("/punctuate", content=chunks).status_code == 413


@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer wrong", f"Basic {API_KEY}"])
def test_api_key_protects_models_and_metrics(authorization, client):
    headers = {"Authorization": authorization}
    assert client.post("/search", json={"inputs": ["好"]}, headers=headers).status_code == 401
    statuses = [
        client.get(path, headers=headers).status_code for path in ("/metrics", "/health", "/docs")
    ]
    assert statuses == [401, 200, 200]


def test_responses_conform_to_openapi_specification(served_models, tmp_path):
    # A request that fits the schema can still name no model, or give a text to a model of pairs.
    arguments = ["--exclude-checks", "positive_data_acceptance", "--phases", "coverage,fuzzing"]
    arguments += ["--header", f"Authorization: Bearer {API_KEY}", "--generation-database", "none"]
    arguments += ["--max-examples", 50, "--seed", 0]
    script = "from schemathesis.cli import schemathesis; schemathesis()"
    models = [f"{name}={served_models[name]}" for name in ("names", "marks", "faq")]
    with start_server(*models, "--api-key", API_KEY, log_path=tmp_path / "log.txt") as (_, url):
        process = run_python("-c", script, "run", f"{url}/openapi.json", *arguments, cwd=tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr


def test_sigterm_finishes_request_in_flight(served_models, tmp_path):
    body = json.dumps({"inputs": ["房子还有吗"]}).encode()
    head = "POST /punctuate HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
    with start_server(served_models["marks"], log_path=tmp_path / "log.txt") as (process, url):
        address = urlsplit(url).hostname, urlsplit(url).port
        assert address[0] == "127.0.0.1"
        with socket.create_connection(address, 30) as connection:
            connection.sendall(
                f"{head}Expect: 100-continue\r\nContent-Length: {len(body)}\r\n\r\n".encode()
            )
            assert b"100 Continue" in connection.recv(99)
            process.send_signal(signal.SIGTERM)
            with pytest.raises(ConnectionError):
                while True:  # Until it has stopped listening.
                    socket.create_connection(address, 30).close()
            connection.sendall(body)
            response = connection.makefile("rb").read().decode()
        assert response.startswith("HTTP/1.1 200")
        results = json.loads(response.partition("\r\n\r\n")[2])["results"]
        assert results == dapt.load(served_models["marks"]).punctuate(["房子还有吗"])
        assert process.wait(30) in (0, -signal.SIGTERM)


@pytest.mark.parametrize("arguments", [[], ["--api-key", ""]])
def test_public_host_without_api_key_is_rejected(arguments, run_command, monkeypatch):
    monkeypatch.delenv("DAPT_API_KEY", raising=False)
    status, _, log = run_command("serve", "no/such/model", "--host", "0.0.0.0", *arguments)
    assert (status, "Set DAPT_API_KEY" in log) == (1, True)


def test_websocket_streams_each_text_as_python_does(client, served_models):
    url, text = f"ws://{client.base_url.netloc.decode()}/punctuate/stream", "".join(CHAT[:40])
    stream = dapt.load(served_models["marks"]).open_stream()
    expected = stream.push_text(text) + stream.finish_text()
    with connect(url, additional_headers=AUTHORIZATION, proxy=None) as connection:
        for size in (7, 300):
            parts = []
            for message in [*({"text": part} for part in sliced(text, size)), {"end": True}]:
                connection.send(json.dumps(message))
                parts.append(json.loads(connection.recv(60))["text"])
            assert "".join(parts) == expected != parts[-1]
        connection.send("not JSON")
        with pytest.raises(ConnectionClosedError, match="1008"):
            connection.recv(60)
    with pytest.raises(InvalidStatus, match="401"):
        connect(url, proxy=None)
