"""Rebuilding the GIN index of lineage digests.

VACUUM never removes a key from a GIN index, and each record's key adds one. Without rebuilds, the
index would grow with every record ever written, regardless of how many remain.
"""

import logging
import threading
import time

import psycopg

from efface_registry.db.pool import Database
from efface_registry.errors import Unavailable
from efface_registry.repositories import maintenance
from efface_workers.runtime.logs import describe_error

_ERROR_BACKOFF_SECONDS = 60

log = logging.getLogger("efface.worker")


class LineageIndex:
    """Reads, writes and forgets continue during a rebuild. A scrub waits for its snapshot."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._thread: threading.Thread | None = None

    def rebuild_if_bloated(self) -> None:
        is_rebuilding = self._thread and self._thread.is_alive()
        if not is_rebuilding and maintenance.is_lineage_index_bloated(self._database):
            self._thread = threading.Thread(target=self._try_rebuild, daemon=True)
            self._thread.start()

    def _try_rebuild(self) -> None:
        try:
            maintenance.rebuild_lineage_index(self._database)
        except (psycopg.Error, Unavailable) as error:
            log.error("The lineage index could not be rebuilt: %s", describe_error(error))
            time.sleep(_ERROR_BACKOFF_SECONDS)
