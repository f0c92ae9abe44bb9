"""The queue, and failures of a model, with predictors that the test controls."""

import asyncio
import threading
from types import SimpleNamespace

import httpx

from dapt.serving.app import Limits, build_app
from data_tools.common.errors import UserError


class UppercasePredictor:
    pipeline = SimpleNamespace(methods=("punctuate",))

    def __init__(self):
        self.calls, self.started, self.released = [], threading.Event(), threading.Event()

    def punctuate(self, texts, *_):
        self.calls.append(texts)
        self.started.set()
        assert self.released.wait(30)
        if "bad" in texts or "crash" in texts:
            raise (UserError if "bad" in texts else RuntimeError)(f"private {texts}")
        return [text.upper() for text in texts]


def post_while_busy(predictor, texts, max_queue_length):
    """Returns the responses to `texts`, which all arrive during one call of the model."""

    async def post_texts():
        app = build_app({"model": predictor}, Limits(999, 9, max_queue_length), None)
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://x"
        ) as client:

            def start_request(text):
                return asyncio.create_task(client.post("/punctuate", json={"inputs": [text]}))

            first = start_request("first")
            await asyncio.to_thread(predictor.started.wait)
            tasks = list(map(start_request, texts))
            expected_metric = f"dapt_queue_requests {min(len(texts), max_queue_length)}.0"
            while expected_metric not in (await client.get("/metrics")).text:
                await asyncio.sleep(0)
            await asyncio.gather(*tasks[max_queue_length:])
            predictor.released.set()
            return (await asyncio.gather(first, *tasks))[1:]

    return asyncio.run(asyncio.wait_for(post_texts(), 60))


def test_full_queue_is_answered_at_once_and_waiting_requests_share_one_call():
    responses = post_while_busy(predictor := UppercasePredictor(), list("abcde"), 3)
    assert [response.status_code for response in responses] == [200, 200, 200, 503, 503]
    assert [response.json()["results"] for response in responses[:3]] == [["A"], ["B"], ["C"]]
    assert predictor.calls == [["first"], ["a", "b", "c"]]


def test_failure_affects_its_own_request_and_quotes_no_other_text(caplog, capfd):
    responses = post_while_busy(UppercasePredictor(), ["a", "bad", "b", "crash", "c"], 9)
    assert [response.status_code for response in responses] == [200, 422, 200, 500, 200]
    assert responses[1].json() == {"detail": "private ['bad']"}
    log = caplog.text + capfd.readouterr().err
    assert "RuntimeError" in log and "['crash']" not in log + responses[3].text
