"""Where a scope is indexed, and how far indexing has progressed."""

import math
import time
from collections.abc import Iterable
from typing import NamedTuple

from efface_registry.db.pool import Database
from efface_registry.digests import Digest
from efface_registry.errors import Unavailable
from efface_registry.repositories.slots import ROUTE_TTL_SECONDS

_SLOT_SHIFT = 55


class RoutesChanged(Exception):
    """A search used routes that are no longer current, so its rankings may be incomplete."""


class Route(NamedTuple):
    """An index instance, and the slots that it owns."""

    store: str
    instance: str
    url: str | None
    dimension: int
    model: str | None
    route_hash: int
    slots: frozenset[int]


class RouteCache:
    """The routes of all slots. Thread-safe. `records.fetch_hits` detects an outdated one."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._routes: list[Route] = []
        self._expires_at = -math.inf

    def get_routes(self) -> list[Route]:
        return self._routes if time.monotonic() < self._expires_at else self.refresh_routes()

    def refresh_routes(self) -> list[Route]:
        expires_at = time.monotonic() + ROUTE_TTL_SECONDS
        rows = self._database.call_function("get_search_routes")
        routes = [Route._make((*columns, frozenset(slots))) for *columns, slots in rows]
        self._routes, self._expires_at = routes, expires_at
        return routes


class RoutedScopes:
    """The scopes of one search, grouped by the instance of each of `stores` that owns them.

    Raises Unavailable if `routes` has no owner for one.
    """

    def __init__(self, routes: list[Route], stores: Iterable[str], numbers: list[int]) -> None:
        self.numbers = numbers
        self.groups: list[tuple[Route, list[int]]] = []
        self.slots: list[int] = []
        self.route_hashes: list[int] = []
        """For each of `slots`, the hash of the route that the search uses."""
        slots = {number >> _SLOT_SHIFT for number in numbers}
        for store in stores:
            unrouted_count = len(slots)
            for route in routes:
                if route.store == store and (owned_slots := slots & route.slots):
                    owned = [number for number in numbers if number >> _SLOT_SHIFT in owned_slots]
                    self.groups.append((route, owned))
                    self.slots += owned_slots
                    self.route_hashes += [route.route_hash] * len(owned_slots)
                    unrouted_count -= len(owned_slots)
            if unrouted_count:
                raise Unavailable(f"No instance of {store} has this scope yet: see `efface stores`")


def get_latest_generation(database: Database) -> int:
    return int(database.fetch_value("SELECT last_value FROM efface.generation_counter"))


def find_lagging_instances(
    database: Database, generation: int, tenant: Digest, scope_numbers: list[int] | None
) -> dict[str, str | None]:
    """Return each instance that has not indexed up to `generation`, with its recent error.

    With `scope_numbers`, only writes to those scopes count.
    """
    return dict(database.call_function("find_lagging_instances", generation, tenant, scope_numbers))
