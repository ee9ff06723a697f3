"""A connector that calls a signed webhook, which responds with the result or confirms later."""

import uuid
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Annotated, ClassVar

import msgspec

from efface_stores import webhooks
from efface_stores.protocol import Connector, Deferred, Purged, Selection, StoreError

type Counts = dict[str, Annotated[int, msgspec.Meta(ge=0, lt=2**20)]]


class _PurgeResponse(msgspec.Struct):
    remaining: Counts
    """For every id, the entry count that the processor measured after the purge."""
    removed: Counts = {}


@dataclass
class Webhook(Connector):
    url: str = field(repr=False)
    secret: str = field(repr=False)
    timeout_seconds: Annotated[float, msgspec.Meta(gt=0, le=300)] = 15
    resend_seconds: Annotated[float, msgspec.Meta(gt=0, le=30 * 86_400)] = 3600

    batch_size: ClassVar[int] = 100

    def __post_init__(self) -> None:
        self._endpoint = webhooks.Webhook(self.url, self.secret, timeout=self.timeout_seconds)

    def check(self) -> None:
        self._send_event("store.check", {})

    def count(self, selection: Selection) -> None:
        """Return None: a preview must not send ids to a third party."""

    def purge(self, selection: Selection) -> Purged:
        requests = [{"id": id, "ids": ids} for id, ids in sorted(selection.requests.items())]
        reply = self._send_event(
            "store.purge", {"ids": sorted(selection.ids), "requests": requests}
        )
        if reply.status == HTTPStatus.ACCEPTED:
            raise Deferred(self.resend_seconds)
        try:
            response = msgspec.json.decode(reply.body, type=_PurgeResponse)
        except msgspec.DecodeError:
            raise StoreError(
                'the webhook must answer {"removed": {…}, "remaining": {…}}, or 202'
            ) from None
        outcomes: dict[str, int | StoreError] = {}
        for id in selection.ids:
            if id not in response.remaining:
                outcomes[id] = StoreError("the webhook did not say what remains of this id")
            elif response.remaining[id]:
                outcomes[id] = StoreError("the webhook says that entries remain")
            elif removed := response.removed.get(id):
                outcomes[id] = removed
        return outcomes

    def _send_event(self, event_type: str, data: dict[str, object]) -> webhooks.Reply:
        # Each attempt has a new message id, so that the receiver verifies the purge again.
        return self._endpoint.send(f"msg_{uuid.uuid4().hex}", {"type": event_type, "data": data})
