"""How much memory the open calls of one token, and of all tokens, may use in one process."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable
from functools import partial

from starlette.exceptions import HTTPException

MIB = 2**20
QUEUE_TIMEOUT_SECONDS = 10.0
MAX_JSON_VALUES = 2_000_000
SMALL_RESPONSE_BYTES = MIB
LARGE_RESPONSE_BYTES = 16 * MIB

_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class Quota:
    """A weighted semaphore with a limit for each token and a limit for the process."""

    def __init__(self, description: str, token_limit: int, process_limit: int) -> None:
        self._description = description
        self._token_limit = token_limit
        self._available = process_limit
        self._used: Counter[str] = Counter()
        self._waiters: dict[asyncio.Future[None], tuple[str, int]] = {}

    async def acquire(self, token: str, amount: int) -> Callable[[], None]:
        """Wait for `amount`, or at most the token's whole limit. Returns its release function."""
        amount = min(amount, self._token_limit)
        release = partial(self._release, token, amount)
        if self._try_acquire(token, amount):
            return release
        granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters[granted] = token, amount
        try:
            await asyncio.wait([granted], timeout=QUEUE_TIMEOUT_SECONDS)
        except asyncio.CancelledError:
            if granted.done():
                release()
            raise
        finally:
            self._waiters.pop(granted, None)
        if not granted.done():
            raise HTTPException(429, f"Too many {self._description} are in progress. Try again")
        return release

    def _try_acquire(self, token: str, amount: int) -> bool:
        if amount > min(self._available, self._token_limit - self._used[token]):
            return False
        self._used[token] += amount
        self._available -= amount
        return True

    def _release(self, token: str, amount: int) -> None:
        self._available += amount
        self._used[token] -= amount
        if not self._used[token]:
            del self._used[token]
        for granted, request in list(self._waiters.items()):
            if self._try_acquire(*request):
                del self._waiters[granted]
                granted.set_result(None)


class Quotas:
    """The quotas of one process. Calls acquire them in this order, which prevents deadlock."""

    def __init__(self) -> None:
        self.body_bytes = Quota("large request bodies", 32 * MIB, 96 * MIB)
        self.body_values = Quota("large JSON bodies", MAX_JSON_VALUES, 2 * MAX_JSON_VALUES)
        self.response_bytes = Quota("reads, searches and exports", 40 * MIB, 120 * MIB)


def count_json_values(text: bytes) -> int:
    """Return an upper bound on the values in `text`, which parse to up to 30 times its size."""
    if (count := _count_delimiters(text)) > MAX_JSON_VALUES:
        return _count_delimiters(_JSON_STRING.sub(b"", text))
    return count


def _count_delimiters(text: bytes) -> int:
    return 1 + sum(map(text.count, (b",", b"[", b"{")))
