"""Finding the records that name a person without being marked as about them."""

from functools import partial

from pydantic import Field

from efface.http.api.erasures import Terms
from efface.http.api.people import Person
from efface.http.api.strict import create_strict_router, make_example_config
from efface.http.state import Eraser
from efface.mentions.results import Mentions

MAX_ITEMS = 1000

router = create_strict_router("People")


class MentionSearch(Person):
    model_config = make_example_config({"subject": "ana@example.com", "terms": ["Ana Silva"]})

    terms: Terms = Field(default_factory=list)
    limit: int = Field(0, ge=0, le=MAX_ITEMS, description="The records to list. Above 0: admin.")


@router.post("/mentions")
async def find_mentions(caller: Eraser, body: MentionSearch) -> Mentions:
    """What `include_mentions` would add to an erasure. Nothing is changed or stored."""
    if body.limit:
        caller.require("admin")  # The items quote other people's records.
    scan_tenant = partial(
        caller.client.find_mentions,
        body.subject,
        body.terms,
        limit=body.limit,
        id_type=body.id_type,
    )
    return await caller.service.run_bulk(scan_tenant)
