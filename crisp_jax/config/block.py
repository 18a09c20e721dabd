"""What a block is made of."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field

T = TypeVar("T")
FREE, LATER = "free", "later"
# Changes how a stage is computed or watched, or where it ends, and so may change on resuming.
Free = Annotated[T, FREE]
# The first release lacked it. A config or a stored stage without it has the default.
Later = Annotated[T, LATER]

Count = Annotated[int, Field(ge=0)]  # As a size, 0 means all, or off.
Size = Annotated[int, Field(gt=0)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]


class Block(BaseModel, frozen=True, allow_inf_nan=False):
    @classmethod
    def marked(cls, mark: str) -> dict[str, Any]:
        """The keys that are `FREE` or `LATER`, with their defaults."""
        fields = cls.model_fields.items()
        return {key: field.default for key, field in fields if mark in field.metadata}

    def select(self, kind: type[T], **more: Any) -> T:
        """A dataclass of some of these values, and `more`. No other key then recompiles it."""
        values = dict(self) | more
        return kind(**{name: values[name] for name in kind.__annotations__ if name in values})
