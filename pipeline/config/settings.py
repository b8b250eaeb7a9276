"""The base of everything that a user can set, and plain words for what is wrong with it."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from pipeline.config.addresses import public_values
from pipeline.config.errors import InputError, suggest


class Settings(BaseModel):
    """Frozen, and strict about keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {suggest(key, cls.model_fields)}")
        return values

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str) -> Self:
        """Validate, raising an `InputError` that starts with `where`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems: dict[str, str] = {}
            for problem in error.errors():
                # A union adds the names of its branches to the location, and they are no keys of the user's.
                key = ".".join(str(part) for part in problem["loc"] if not set("[(") & set(str(part)))
                message = problem["msg"].removeprefix("Value error, ").replace("Field required", "this key is missing")
                if problem["type"] == "tuple_type":
                    message = f"this must be a list, as in [{public_values(problem['input'])!r}]"
                problems.setdefault(key, f"{key}: {message}" if key else message)
            raise InputError(f"{where}: {'; '.join(problems.values())}") from None

    def but(self, **changes: Any) -> Self:
        """A copy with these values, which are not checked. A tuple that JSON has made a list becomes a tuple again."""
        tuples = {key: tuple(each) for key, each in changes.items() if isinstance(each, list)}
        changes |= {key: each for key, each in tuples.items() if not isinstance(getattr(self, key), list)}
        return self.model_copy(update=changes)
