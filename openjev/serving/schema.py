"""The wire format, for the OpenAPI document. These types check nothing at run time: `parse_request` does that."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from ..questions_openjev import MAX_LEVELS, MAX_OPTIONS

Content = str | dict[str, Any] | list[Any]
Probability = Annotated[float, Field(ge=0, le=1)]

EXAMPLE = {
    "model": "jev-latest",
    "state": "My card was charged twice for one order.",
    "questions": {"refund": {"type": "noul", "instructions": "The customer wants money back."}},
}


class NoulQuestion(BaseModel):
    """Yes or no. It needs instructions, or a description of one side."""

    type: Literal["noul"]
    instructions: Content | None = None
    criteria: dict[Literal["true", "false"], Content | None] | None = None


class ChoiceQuestion(BaseModel):
    """One of several named options."""

    type: Literal["choice"]
    instructions: Content | None = None
    criteria: dict[str, Content | None] = Field(min_length=1, max_length=MAX_OPTIONS)


class ScoreQuestion(BaseModel):
    """A place on a scale, whose levels are listed lowest first."""

    type: Literal["score"]
    instructions: Content | None = None
    criteria: list[Content] = Field(min_length=1, max_length=MAX_LEVELS)


class JevRequest(BaseModel):
    model: str
    state: Content
    questions: dict[str, NoulQuestion | ChoiceQuestion | ScoreQuestion] = Field(min_length=1)


class Asset(BaseModel):
    type: Literal["image"]
    data_base64: str | None = None
    part: str | None = Field(None, description="The part of a multipart/form-data body that holds the image.")


class ExtendedRequest(JevRequest):
    truncate: bool = Field(False, description="Cut too long a state. Each answer's `truncated` counts the tokens cut.")
    details: bool = Field(False, description="Keep the fields that calibration adds to answers, such as abstention.")
    confidence: Literal["jev", "entropy", "top"] = "jev"
    images: list[str] | None = Field(None, description="Data URLs, for a model that reads images.")
    assets: dict[str, Asset] | None = Field(None, description="Images by the placeholder that stands for each.")


class NoulAnswer(BaseModel):
    type: Literal["noul"]
    noul: Probability


class ChoiceAnswer(BaseModel):
    type: Literal["choice"]
    choice: str
    probabilities: dict[str, Probability]
    confidence: Probability


class ScoreAnswer(BaseModel):
    type: Literal["score"]
    score: float = Field(ge=0, description="The expected level, counted from 0.")
    legend: dict[str, Content]
    probabilities: dict[str, Probability]
    confidence: Probability


class Usage(BaseModel):
    input_tokens: int
    output_tokens: int


class JevResponse(BaseModel):
    model: str
    answers: dict[str, NoulAnswer | ChoiceAnswer | ScoreAnswer]
    usage: Usage


class ModelCard(BaseModel):
    name: str
    description: str
    release_date: str


class ModelList(BaseModel):
    models: list[ModelCard]


class Violation(BaseModel):
    loc: list[str | int]
    msg: str
    type: str


class SchemaError(BaseModel):
    detail: list[Violation]


class Cause(BaseModel):
    error_type: str
    message: str


class Error(BaseModel):
    detail: Cause | str


RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"model": JevResponse, "description": "An answer for each question."},
    400: {"model": Error, "description": "Too many tokens, an unknown model, or a request that cannot be answered."},
    401: {"model": Error, "description": "The key is missing or wrong."},
    413: {"model": Error, "description": "The body is too large."},
    422: {"model": SchemaError, "description": "A field is missing or invalid."},
    429: {"model": Error, "description": "The queue is full. Try again after `retry-after` seconds."},
}


def describe_request(document: dict[str, Any], strict: bool, needs_key: bool) -> None:
    """Add what FastAPI cannot see to its OpenAPI document, since the route reads its own body."""
    schema = (JevRequest if strict else ExtendedRequest).model_json_schema(ref_template="#/components/schemas/{model}")
    document["components"]["schemas"] |= schema.pop("$defs")
    content = {"application/json": {"schema": schema, "example": EXAMPLE}}
    document["paths"]["/v1/systemone"]["post"]["requestBody"] = {"required": True, "content": content}
    if needs_key:
        document["components"]["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"bearer": []}]
