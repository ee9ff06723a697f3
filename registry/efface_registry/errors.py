"""Efface's errors. A message names a field or a cause, never what a user stored."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from efface_registry.models import BatchSummary, Receipt


class EffaceError(Exception):
    """Efface could not do what was asked."""

    retryable: bool = False
    """Whether a retry can succeed, with fresh data if the message asks for it."""

    def __init__(self, message: str | None = None) -> None:
        super().__init__(message or type(self).__doc__)


class InvalidInput(EffaceError):
    """An argument is not valid."""


class MemoryNotFound(EffaceError):
    """Nothing is stored at this key."""


class MemoryExpired(MemoryNotFound):
    """This record has expired. The key may be written again."""

    retryable = True


class MemoryForgotten(EffaceError):
    """This key, scope or subject, or a source of this record, was forgotten. Do not retry."""


class WriteConflict(EffaceError):
    """Another write committed first. Read the record again."""

    retryable = True


class CascadeIncomplete(EffaceError):
    """The forget is committed and in progress, but it has not reached the awaited status."""

    retryable = True

    def __init__(self, message: str, receipt: Receipt) -> None:
        super().__init__(message)
        self.receipt = receipt

    def __reduce__(self) -> tuple[type, tuple[str, Receipt]]:
        return type(self), (str(self), self.receipt)


class BatchIncomplete(EffaceError):
    """Some rows of a batch are not fenced: they are scheduled, await approval or are cancelled."""

    def __init__(self, summary: BatchSummary) -> None:
        unfenced_count = summary.queued + summary.cancelled
        super().__init__(
            f"Batch {summary.id} is {summary.status}: {unfenced_count:,} of its "
            f"{summary.requests:,} requests are not fenced"
        )
        self.summary = summary
        self.retryable = not summary.cancelled

    def __reduce__(self) -> tuple[type, tuple[BatchSummary]]:
        return type(self), (self.summary,)


class CertificateAltered(EffaceError):
    """A PDF's JWS is valid and has `claims`, but the file was changed after it was issued."""

    def __init__(self, claims: dict[str, Any]) -> None:
        super().__init__(
            "The PDF was altered or saved again after it was issued, so its visible text is not "
            "verified. Only the claims of the JWS that it carries are"
        )
        self.claims = claims

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return type(self), (self.claims,)


class Unavailable(EffaceError):
    """A server or worker did not respond."""

    retryable = True


class KeyringUnavailable(Unavailable):
    """No instance of the keyring can be read, so no record can be read or written."""


class KeyDestroyed(MemoryNotFound):
    """This record's key was destroyed, so it cannot be decrypted. The database was probably
    restored to a time before the record was erased. The key may be written again."""


class SetupError(EffaceError):
    """Efface is not set up to do this."""
