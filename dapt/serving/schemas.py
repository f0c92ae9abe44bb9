"""The bodies of requests and responses, which are also the OpenAPI specification."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from dapt.inference.retrieval import DEFAULT_TOP_K, MAX_TOP_K

Row = dict[str, str | int | float | bool | None]


class Dialogue(BaseModel):
    query: str
    replies: list[str]


class Request[Input](BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    inputs: list[Input]
    model: Annotated[str | None, Field(description="Needed if several serve the endpoint.")] = None


class PredictRequest(
    Request[str | Annotated[list[str], Field(min_length=2, max_length=2)] | Dialogue | Row]
):
    """Each input is a text, a pair of texts, a dialogue, or a row as in a JSONL file."""


class EmbedRequest(Request[str]):
    """Each input is a text."""


class PunctuateRequest(Request[str]):
    """Each input is a text, of any number of lines."""

    correct: Annotated[bool, Field(description="Also replace or remove existing marks.")] = False
    confidence: Annotated[float, Field(ge=0.5, le=1)] | None = None


class SearchRequest(Request[str]):
    """Each input is a query."""

    top_k: Annotated[int, Field(ge=1, le=MAX_TOP_K)] = DEFAULT_TOP_K


class Classification(BaseModel):
    row: int
    label: str | None
    probability: float | None
    probabilities: dict[str, float] | None
    truncated: bool


class LabelSet(BaseModel):
    row: int
    labels: list[str] | None
    probabilities: dict[str, float] | None
    truncated: bool


class Regression(BaseModel):
    row: int
    score: float | None
    truncated: bool


class Entity(BaseModel):
    text: str
    label: str
    start: int
    end: int


class Entities(BaseModel):
    row: int
    entities: list[Entity]


Prediction = Classification | LabelSet | Regression | Entities


class Candidate(BaseModel):
    intent: str
    question: str
    score: float


class Answer(BaseModel):
    row: int
    intent: Annotated[str | None, Field(description="Null if the query is rejected.")]
    answer: str | None = None
    score: float
    candidates: list[Candidate]


class Results[Result](BaseModel):
    results: list[Result]


class Health(BaseModel):
    status: Literal["ok"]


class Error(BaseModel):
    detail: str
