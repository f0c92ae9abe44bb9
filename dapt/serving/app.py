"""The endpoints."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastapi import (
    APIRouter,
    Depends,
    FastAPI,
    HTTPException,
    Request,
    Response,
    WebSocket,
    WebSocketDisconnect,
)
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

import dapt
from dapt.inference.pipelines.punctuation_stream import PunctuationStream
from dapt.inference.predictor import Predictor
from dapt.serving import operations, schemas
from dapt.serving.authentication import ApiKeyMiddleware
from dapt.serving.batching import Operation, QueueFullError, RequestBatcher
from dapt.serving.monitoring import Metrics, MonitoringMiddleware
from dapt.serving.streaming import serve_stream
from data_tools.common.errors import UserError, suggest_choice

ERRORS: dict[int | str, dict[str, Any]] = {
    status: {"model": schemas.Error, "description": description}
    for status, description in {
        400: "The body cannot be parsed.",
        401: "The API key is missing or wrong.",
        404: "No such model serves this endpoint.",
        413: "The body or the input count exceeds its limit.",
        422: "The request, or one of its inputs, is invalid.",
        503: "The queue is full.",
    }.items()
}
ERRORS[413]["content"] = {"text/plain": {}}


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int
    max_inputs: int
    max_queue_length: int


class Service:
    """The models by name, and the queue in front of them."""

    def __init__(self, predictors: Mapping[str, Predictor], limits: Limits) -> None:
        self.predictors, self.limits, self.metrics = predictors, limits, Metrics()
        self.batcher = RequestBatcher(limits.max_queue_length, self.metrics.batch_size.observe)
        self.metrics.queue_length.set_function(lambda: len(self.batcher.queue))

    def select_predictor(self, name: str | None, method: str) -> Predictor:
        """Return the model `name`, by default the only one that supports the `Predictor` method."""
        names = [n for n, model in self.predictors.items() if method in model.pipeline.methods]
        if not names:
            raise HTTPException(404, "No model on this server supports this endpoint.")
        if name is None and len(names) > 1:
            raise HTTPException(422, f"Set 'model' to one of: {', '.join(names)}.")
        if name is not None and name not in names:
            hint = suggest_choice(name[:100], names)
            raise HTTPException(404, f"'model' names no model for this endpoint. {hint}")
        return self.predictors[name or names[0]]

    async def run_operation(self, operation: Operation, inputs: Any, byte_count: int) -> Any:
        try:
            return await self.batcher.submit_request(operation, inputs, byte_count)
        except QueueFullError:
            detail = f"{self.limits.max_queue_length} requests are waiting. Try again."
            raise HTTPException(503, detail, {"Retry-After": "1"}) from None
        except UserError as error:
            raise HTTPException(422, str(error).encode(errors="replace").decode()) from None

    async def answer_request(
        self, operation: Operation, body: schemas.Request[Any], request: Request
    ) -> Response:
        if (count := len(body.inputs)) > (limit := self.limits.max_inputs):
            raise HTTPException(413, f"'inputs' has {count} items, and the limit is {limit}.")
        inputs = body.model_dump()["inputs"]
        results = await self.run_operation(operation, inputs, len(await request.body()))
        return JSONResponse({"results": results})


def build_app(predictors: Mapping[str, Predictor], limits: Limits, api_key: str | None) -> FastAPI:
    """Return the ASGI application."""
    service = Service(predictors, limits)
    app = FastAPI(title="dapt", version=dapt.__version__, redoc_url=None)
    # The dependency only describes the header for the OpenAPI page.
    security = [Depends(HTTPBearer(auto_error=False))] if api_key else []
    app.include_router(_build_model_router(service), dependencies=security)

    @app.websocket("/punctuate/stream")
    async def punctuate_stream(socket: WebSocket, model: str | None = None) -> None:
        def open_stream() -> PunctuationStream:
            return service.select_predictor(model, "punctuate").open_stream()

        with suppress(WebSocketDisconnect):
            await serve_stream(socket, open_stream, service.run_operation)

    @app.get("/health")
    async def get_health() -> schemas.Health:
        return schemas.Health(status="ok")

    unauthorized = {"description": ERRORS[401]["description"], "content": {"application/json": {}}}

    @app.get(
        "/metrics",
        response_class=PlainTextResponse,
        dependencies=security,
        responses={401: unauthorized},
    )
    async def get_metrics() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(RequestValidationError)
    async def report_invalid_request(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        detail = f"{'.'.join(map(str, first['loc']))[:200]}: {first['msg']}"
        # With ASCII escapes, since a key can be an unpaired surrogate.
        return Response(json.dumps({"detail": detail}), 422, media_type="application/json")

    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=limits.max_body_bytes)
    if api_key:
        app.add_middleware(ApiKeyMiddleware, api_key=api_key)
    app.add_middleware(MonitoringMiddleware, metrics=service.metrics)
    return app


def _build_model_router(service: Service) -> APIRouter:
    router = APIRouter(responses=ERRORS)

    @router.post("/predict", response_model=schemas.Results[schemas.Prediction])
    async def predict_labels(body: schemas.PredictRequest, request: Request) -> Response:
        """Label each text, pair or reply, or find its entities."""
        operation = operations.Predict(service.select_predictor(body.model, "predict"))
        return await service.answer_request(operation, body, request)

    @router.post("/punctuate", response_model=schemas.Results[str])
    async def punctuate_texts(body: schemas.PunctuateRequest, request: Request) -> Response:
        """Insert punctuation marks."""
        predictor = service.select_predictor(body.model, "punctuate")
        operation = operations.Punctuate(predictor, body.correct, body.confidence)
        return await service.answer_request(operation, body, request)

    @router.post("/search", response_model=schemas.Results[schemas.Answer])
    async def search_intents(body: schemas.SearchRequest, request: Request) -> Response:
        """Find the FAQ entry that answers each query."""
        predictor = service.select_predictor(body.model, "search_intents")
        return await service.answer_request(operations.Search(predictor, body.top_k), body, request)

    @router.post("/embed", response_model=schemas.Results[list[float]])
    async def embed_texts(body: schemas.EmbedRequest, request: Request) -> Response:
        """Compute embeddings with an L2 norm of 1."""
        operation = operations.Embed(service.select_predictor(body.model, "embed_texts"))
        return await service.answer_request(operation, body, request)

    return router
