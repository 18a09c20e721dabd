"""The requests that the server takes, in OpenAI's and vLLM's shapes, and how it refuses one.

A field that would have no effect here is refused, unless it is null or has its neutral value.
"""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, ValidationError, model_validator

from crisp_jax.sampling.streaming import TOP_TOKENS
from data_gen.common.errors import InputError

MOST_INPUTS = 256
USUAL_CONTEXT = 8192
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Name = Annotated[str, Field(max_length=200, pattern=r"^[^\n]*$")]


class Refused(Exception):
    """A request that gets an HTTP error. An `InputError` is one too, with the status 400."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


class Admission:
    """Counts the requests that are under way or waiting, and refuses any beyond `most`."""

    def __init__(self, most: int) -> None:
        self.most, self.count = most, 0

    @contextlib.contextmanager
    def one(self) -> Iterator[None]:
        if self.count >= self.most:
            raise Refused(429, f"The queue is full, at {self.most} requests.", "queue_full")
        self.count += 1
        try:
            yield
        finally:
            self.count -= 1


def check_length(tokens: int, context: int, what: str) -> None:
    if tokens > context:
        message = f"{what} would take {tokens} tokens, and the context is {context}."
        raise Refused(400, message, "context_length_exceeded")


class _Object(BaseModel, extra="forbid", allow_inf_nan=False):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        is_object = isinstance(given, dict)
        return {k: v for k, v in given.items() if v not in (None, [])} if is_object else given

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            is_unknown = first["type"] == "extra_forbidden"
            problem = "This server doesn't support it" if is_unknown else first["msg"]
            place = ".".join(map(str, first["loc"]))[:100] or "The body"
            raise InputError(f"{place}: {problem}.") from None


class _TextPart(_Object):
    type: Literal["text"]
    text: str


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart] = ""
    # Clients send back what they were given. Only an NGS reads it.
    reasoning: str = ""
    reasoning_content: str = ""

    @property
    def turn(self) -> dict[str, str]:
        content = self.content
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class _Schema(_Object):
    name: str = ""
    description: str = ""
    strict: bool = True  # The schema is always enforced.
    definition: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("give json_schema if that is the type, and only then")
        return self


class _StreamOptions(_Object):
    include_usage: bool = False


class _TemplateOptions(_Object):
    enable_thinking: bool | None = None


class ChatRequest(_Object):
    """The body of POST /v1/chat/completions."""

    model: str = ""
    messages: list[Message] = Field(min_length=1)
    culture: _Name = ""
    n: int = Field(1, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = []
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=TOP_TOKENS)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat = _ResponseFormat()
    reasoning_effort: Literal["none"] | None = None
    chat_template_kwargs: _TemplateOptions = _TemplateOptions()
    frequency_penalty: float = Field(0, ge=0, le=0)
    presence_penalty: float = Field(0, ge=0, le=0)
    store: Literal[False] = False
    user: str = ""

    @property
    def wants_thinking(self) -> bool | None:
        """Whether thinking was turned on or off. None leaves it to the model."""
        return False if self.reasoning_effort else self.chat_template_kwargs.enable_thinking

    @property
    def wanted_schema(self) -> dict[str, Any] | None:
        if own := self.response_format.json_schema:
            return own.definition
        return {"type": "object"} if self.response_format.type == "json_object" else None


class ScoreRequest(_Object):
    """The body of POST /classify. It has either `messages`, or text with the template applied."""

    model: str = ""
    messages: list[Message] = []
    input: str | Annotated[list[str], Field(max_length=MOST_INPUTS)] = []
    culture: _Name = ""
    norm: str = ""
    add_special_tokens: bool = True  # To an `input`.
    use_activation: bool = Field(
        True, validation_alias=AliasChoices("use_activation", "activation")
    )
    user: str = ""
