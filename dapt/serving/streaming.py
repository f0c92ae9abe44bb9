"""The WebSocket protocol of streaming punctuation."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import HTTPException, WebSocket
from pydantic import BaseModel, ConfigDict, ValidationError

from dapt.inference.pipelines.punctuation_stream import PunctuationStream
from dapt.serving.batching import Operation

SLICE_CHARACTERS = 256  # A long message is interleaved with other requests.
POLICY_VIOLATION, TRY_AGAIN_LATER = 1008, 1013
MAX_REASON_BYTES = 120


class StreamMessage(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    text: str = ""
    end: bool = False


@dataclass(frozen=True)
class AdvanceStream:
    """Each stream is an operation of its own, so it never shares a batch."""

    stream: PunctuationStream

    def run_requests(self, requests: Sequence[str | None]) -> list[Any]:
        stream = self.stream
        return [
            stream.finish_text() if text is None else stream.push_text(text) for text in requests
        ]


async def serve_stream(
    socket: WebSocket,
    open_stream: Callable[[], PunctuationStream],
    run_operation: Callable[[Operation, Any, int], Awaitable[Any]],
) -> None:
    """Answer each `StreamMessage` with the text that has become final."""
    await socket.accept()
    try:
        operation = AdvanceStream(open_stream())
        while (frame := await socket.receive())["type"] == "websocket.receive":
            message = StreamMessage.model_validate_json(
                frame.get("text") or frame.get("bytes") or ""
            )
            starts = range(0, len(message.text), SLICE_CHARACTERS)
            parts = [
                *(message.text[i : i + SLICE_CHARACTERS] for i in starts),
                *[None] * message.end,
            ]
            results = [await run_operation(operation, part, 0) for part in parts]
            await socket.send_json({"text": "".join(results), "end": message.end})
    except ValidationError:
        await socket.close(POLICY_VIOLATION, 'Send {"text": "…"}, and with the last "end": true.')
    except HTTPException as error:
        reason = error.detail.encode()[:MAX_REASON_BYTES].decode(errors="ignore")
        await socket.close(
            TRY_AGAIN_LATER if error.status_code == 503 else POLICY_VIOLATION, reason
        )
