"""Warnings that the command line, the HTTP API and the dashboard share."""

import re

EMPTY_HOLD_WARNING = (
    "This hold protects no record in Efface, and no connected store reported data of this person. "
    "Check the person's id and the tenant. It does cover later writes and connected stores."
)
HELD_DATA_NOTE = (
    "What it keeps is erased on release. Until then it is hidden in Efface, but readable in any "
    "connected store"
)

KEYRING_BACKUP_ADVICE = (
    "The keyring has no backup, and no record can be decrypted without it: "
    "run `efface keyring backup DIR`, with DIR on another disk"
)
OUTAGE_CAUSES = {
    "scheduler": "The scheduler is not responding",
    "broker": "The message broker (Redis or RabbitMQ) cannot be reached",
}
OUTAGE_REMEDIES = {
    "scheduler": "run `efface up`, or `efface worker scheduler`",
    "broker": "check the broker and the scheduler's broker_url, or run `efface up`",
}
UNRESOLVED_HOLD_WARNING = (
    "The hold is placed, and stops a forget under any of the person's ids. Place it again later to "
    "protect the records under their other ids from expiry and other removals too: {}"
)


def format_mistyped_name(name: object, template: str) -> str:
    """Return `template` with the store name `name`, or '' if it may be an address or a number."""
    return template.format(name) if re.fullmatch(r"[A-Za-z][\w-]{0,31}", str(name)) else ""
