"""Routes that record the subjects of entries in connected stores."""

from typing import Annotated

from pydantic import BaseModel, Field

from efface.http.api.memories import Names, Sources, to_source_tuples
from efface.http.api.strict import FAIL_FAST, Body, create_strict_router, make_example_config
from efface.http.state import Writer

MAX_REFERENCES = 10_000

router = create_strict_router("Connected stores")

_CHUNKS = {"store": "chunks", "refs": [101, 102]}


class References(Body):
    model_config = make_example_config(_CHUNKS)

    store: str
    refs: Annotated[list[str | int], FAIL_FAST] = Field(min_length=1, max_length=MAX_REFERENCES)


class Tracking(References):
    model_config = make_example_config(_CHUNKS | {"subjects": ["ana@example.com"]})

    subjects: Names = Field([], description="The people that they are about.")
    sources: Sources = Field([], description="The records that they were made from.")
    ticket: int | None = Field(None, description="Needed after a reinstatement.")


class Untracked(BaseModel):
    untracked: int = Field(description="How many of them were tracked.")


@router.post("/references", status_code=204, name="track")
async def track_references(caller: Writer, body: Tracking) -> None:
    """Track entries before you write them. 410: they are about someone forgotten, so don't."""
    await caller.async_client.track(
        sources=to_source_tuples(body.sources) or [],
        **body.get_sent_fields("store", "refs", "subjects", "ticket"),
    )


@router.post("/references/remove", name="untrack")
async def untrack_references(caller: Writer, body: References) -> Untracked:
    """Say that you have removed these entries yourself."""
    return Untracked(untracked=await caller.async_client.untrack(body.store, body.refs))
