"""Legal clocks: when each request is due, and extending one."""

from efface.client.erasures import check_id
from efface.client.session import ClientBase
from efface_registry.deadlines import Clock, compute_due_date
from efface_registry.errors import InvalidInput
from efface_registry.models import Due
from efface_registry.repositories import activity, clocks

MAX_LISTED = 1000


class ClockOperations(ClientBase):
    def due(self, limit: int = 100) -> list[Due]:
        """Return up to `limit` of this tenant's unerased requests, earliest deadline first."""
        return clocks.list_due(self._database, self._digests.tenant, check_limit(limit))

    def clock(self, id: str) -> Clock | None:
        """Return the clock of the request `id`, or None if it has no received date.

        Raises MemoryNotFound if this tenant has no such request.
        """
        return self._get_clock(id)[1]

    def list_cases(self, id: str) -> list[str]:
        """Return every case of the request `id`: its own, then those given when it was repeated.

        Raises MemoryNotFound if this tenant has no such request.
        """
        return clocks.list_cases(self._database, self._get_clock(id)[0])

    def find_requests(
        self,
        search: str | None = None,
        *,
        missed: bool = False,
        before: int | None = None,
        limit: int = 50,
    ) -> activity.ReceiptPage:
        """Return a page of up to `limit` of this tenant's requests, newest first.

        `search` is a case or ticket id in any letter case, or the first 8 or more characters of a
        request's or batch's id. `missed` keeps the requests that were not erased by their due date.
        `before` is the `next` of the previous page.
        """
        return activity.find_requests(
            *(self._database, self._digests.tenant),
            search=search,
            missed=missed,
            before=before,
            limit=check_limit(limit),
        )

    def extend(self, id: str) -> Clock:
        """Record the one extension that the law allows for the request `id`. Returns its clock.

        Call it once the person has been told. After the deadline it is recorded as `extended_late`,
        and `due` does not move. Raises MemoryNotFound if this tenant has no such request, and
        InvalidInput if the request has no clock.
        """
        position, clock = self._get_clock(id)
        if clock is None:
            raise InvalidInput("This request has no clock: forget it again with a received date")
        due = compute_due_date(clock.received, clock.law, extended=True)
        self.session.try_write_journal(
            clocks.extend_clock(self._database, self._digests.tenant, position, due, self.actor)
        )
        return self._get_clock(id)[1] or clock

    def _get_clock(self, request_id: str) -> tuple[int, Clock | None]:
        return clocks.get_clock(self._database, self._digests.tenant, check_id(request_id))


def check_limit(limit: object) -> int:
    if type(limit) is not int or not 1 <= limit <= MAX_LISTED:
        raise InvalidInput(f"limit must be a whole number from 1 to {MAX_LISTED:,}")
    return limit
