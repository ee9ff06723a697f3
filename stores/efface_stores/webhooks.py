"""Signed HTTP calls, in the format of Standard Webhooks (standardwebhooks.com)."""

import base64
import hmac
import time
import urllib.request
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from http.client import HTTPException
from math import inf
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

from efface_stores.protocol import StoreError

MAX_REPLY_BYTES = 1024 * 1024
MAX_RETRY_AFTER_SECONDS = 86_400
_MIN_SECRET_BYTES = 24
_MAX_THROTTLE_SECONDS = 60
_OVERLOAD_STATUSES = (
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.GATEWAY_TIMEOUT,
)


class WebhookError(StoreError):
    """A failed call. The message omits the URL, which may hold a token, and the payload."""

    def __init__(self, message: str, retry_after_seconds: float = 0) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


class Reply(NamedTuple):
    status: int
    body: bytes


class Webhook:
    """One endpoint. Redirects are not followed: the body goes only where the settings say.

    After 410, an overload status or Retry-After, `send` fails without calling the endpoint: for
    the life of this object after 410, and otherwise until the delay has passed.
    """

    def __init__(self, url: str, secret: str, *, timeout: float = 15) -> None:
        if not _is_plain_url(url):
            raise WebhookError("A webhook's URL must be http or https, with no user or password")
        self._url = url
        self._key = _decode_secret(secret)
        self._timeout = timeout
        self._resume_at = 0.0
        self._throttle_seconds = 0.0
        self._last_failure = ""
        self._opener = urllib.request.OpenerDirector()
        self._opener.add_handler(urllib.request.ProxyHandler())
        self._opener.add_handler(urllib.request.HTTPHandler())
        self._opener.add_handler(urllib.request.HTTPSHandler())

    def send(self, id: str, payload: object) -> Reply:
        """POST JSON once, and raise WebhookError unless the answer is 2xx.

        Every attempt at one message has the same `id`, which the receiver uses to deduplicate.
        """
        if time.monotonic() < self._resume_at:
            raise self._build_error()
        body, now = msgspec.json.encode(payload), int(time.time())
        signature = hmac.digest(self._key, f"{id}.{now}.".encode() + body, "sha256")
        headers = {
            "content-type": "application/json",
            "user-agent": "efface",
            "webhook-id": id,
            "webhook-timestamp": str(now),
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        request = urllib.request.Request(self._url, body, headers)
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                reply = Reply(response.status, response.read(MAX_REPLY_BYTES))
                retry_after = response.headers.get("retry-after", "")
        except (OSError, HTTPException) as error:
            cause = type(getattr(error, "reason", error)).__name__
            raise WebhookError(f"The webhook did not answer ({cause})") from None
        if not 200 <= reply.status < 300:
            self._record_failure(reply.status, _parse_retry_after(retry_after))
            raise self._build_error()
        self._throttle_seconds = 0
        return reply

    def _record_failure(self, status: int, retry_after_seconds: float | None) -> None:
        self._last_failure, delay = f"The webhook answered {status}", 0.0
        if status == HTTPStatus.GONE:
            self._last_failure += ", so it is disabled: correct its URL, or restart the workers"
            delay = inf
        elif retry_after_seconds is not None:
            self._last_failure += " with Retry-After"
            delay = retry_after_seconds
        elif status in _OVERLOAD_STATUSES:
            delay = min(2 * self._throttle_seconds or 1, _MAX_THROTTLE_SECONDS)
            self._throttle_seconds = delay
        self._resume_at = time.monotonic() + delay

    def _build_error(self) -> WebhookError:
        remaining = 0 if self._resume_at == inf else max(self._resume_at - time.monotonic(), 0)
        return WebhookError(self._last_failure, remaining)


def _parse_retry_after(header: str) -> float | None:
    """Convert a number of seconds or an HTTP date to seconds from now. None if it is neither."""
    try:
        if header.strip().isdecimal():
            seconds = float(header)
        else:
            date = parsedate_to_datetime(header)
            seconds = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
    except ValueError, OverflowError:
        return None
    return min(max(seconds, 0), MAX_RETRY_AFTER_SECONDS)


def _is_plain_url(url: str) -> bool:
    with suppress(ValueError):
        parts = urlsplit(url)
        is_web = parts.scheme in ("http", "https") and parts.port != 0
        return is_web and bool(parts.hostname) and parts.username is None and url.isascii()
    return False


def _decode_secret(secret: str) -> bytes:
    with suppress(ValueError):
        encoded = secret.strip().removeprefix("whsec_").rstrip("=")
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
        if len(key) >= _MIN_SECRET_BYTES:
            return key
    raise WebhookError(
        f"A webhook's secret must be {_MIN_SECRET_BYTES} or more random bytes in base64: "
        "make one with `echo whsec_$(openssl rand -base64 32)`"
    )
