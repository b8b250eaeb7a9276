"""What `POST /recommend` takes and gives, and the limits on a request."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from pipeline.scoring.recommender import MOST_HISTORY

MOST_ITEMS = 1000
MOST_BYTES = 2 * 2**20

Id = Annotated[str, Field(min_length=1, max_length=1000)]
Ids = Annotated[list[Id], Field(max_length=MOST_HISTORY, fail_fast=True)]


class Question(BaseModel):
    """Ids are text. A request with no user, history or item gets the fallback list."""

    model_config = ConfigDict(strict=True, extra="forbid", json_schema_extra={"examples": [{"user_id": "u4", "k": 5}]})

    user_id: Id | None = None
    history: Ids | None = Field(None, description="What the visitor has just clicked, oldest first")
    similar_to: Id | None = Field(None, description="List the items most like this one")
    candidates: Ids | None = Field(None, description="Rank only these items")
    exclude: Ids | None = Field(None, description="Leave these items out")
    where: str | None = Field(None, max_length=10_000, description="A SQL condition on the columns in [items] keep")
    k: int = Field(10, ge=1, le=MOST_ITEMS, description="The most items to list. With exploration, up to 100")
    explain: bool = Field(False, description="Add the parts of each score, and the past items behind it")


class Item(BaseModel):
    user_id: str | None
    item_id: str
    rank: int
    score: float
    source: Literal["model", "fallback"]
    parts: dict[str, float] = Field({}, description="Only with `explain`")
    because: list[str] = Field([], description="Only with `explain`")
    propensity: float = Field(1.0, description="Only with exploration: the chance that this item stands at this rank")
    drawn_from: Literal["catalogue", "subset"] | None = Field(None, description="Only with exploration")


class Answer(BaseModel):
    version: int
    request_id: str
    items: list[Item]


class Health(BaseModel):
    """The server answers requests in either status. `problems` says what it cannot do."""

    status: Literal["ok", "degraded"]
    name: str
    version: int
    problems: list[str]


class Refusal(BaseModel):
    error: str
