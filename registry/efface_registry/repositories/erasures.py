"""Forgetting and reinstating a target, previewing a forget, and polling its progress."""

import json
from collections.abc import Mapping
from dataclasses import astuple
from typing import NamedTuple
from uuid import UUID

from efface_registry.db.pool import Database, Row
from efface_registry.deadlines import Clock
from efface_registry.digests import Digest
from efface_registry.models import Forgotten, Preview, Receipt
from efface_registry.repositories.key_leases import EncryptedIds, call_with_encrypted_ids
from efface_registry.repositories.receipts import parse_receipt

type EmittedDigests = Mapping[str, list[Digest]]
"""The digests of the ids that the connected stores emit for each subject's digest."""


class Target(NamedTuple):
    """The key, scope, subject or tenant that a forget applies to."""

    kind: str
    digest: Digest
    covering_digests: list[Digest]
    """The digests whose fences also cover it."""
    parent: Digest | None = None
    name: str | None = None
    """A subject's plain id, which is kept, encrypted, only while a connected store needs it."""
    owner: str | None = None
    """The subject itself, or the subject whose `user` scope contains the target."""
    mentions: str | None = None
    """The records to erase with a subject, from `mentions.encode_tags`."""


def forget_target(
    database: Database,
    tenant: Digest,
    is_tenant_named: bool,
    target: Target,
    case: str | None,
    actor: str | None,
    clock: Clock | None,
) -> Receipt:
    """Fence `target`, open its request and start its `clock`, in one transaction."""

    def send_forget(encrypted_ids: EncryptedIds) -> list[Row]:
        return database.fetch_rows(
            """
            SELECT efface.get_receipt(position)::text, replayed,
                CASE WHEN replayed THEN efface.add_request_case(position, %s, %s)::text END,
                efface.start_clock(position, %s, %s, %s, %s, %s)::text
            FROM efface.forget(%s, %s, %s, ARRAY[%s::uuid], ARRAY[%s::uuid], ARRAY[%s, %s], %s, %s,
                coalesce(efface.tag_mentions(%s::json), '{}'))
            """,
            *(case, actor),
            *(astuple(clock)[:4] if clock else [None] * 4),
            actor,
            *(tenant, is_tenant_named, target.kind, target.digest, target.parent, *encrypted_ids),
            *(case, actor, target.mentions),
        )

    [(text, replayed, *_)] = call_with_encrypted_ids(
        database, [target.digest] * 2, [target.name] * 2, send_forget
    )
    return parse_receipt(text, replayed=replayed)


def reinstate_target(
    database: Database, tenant: Digest, target: Target, reason: str, actor: str | None
) -> int:
    """Lift the fence on `target`, and return the ledger position of the reinstatement."""
    arguments = tenant, target.digest, target.covering_digests, reason, actor
    return int(database.call_function_value("reinstate", *arguments))


def is_reinstated_since(database: Database, tenant: Digest, positions: list[int]) -> bool:
    """Return whether a target of one of the requests at `positions` was later reinstated."""
    return bool(database.call_function_value("is_reinstated_since", tenant, positions))


def find_fence(database: Database, target: Target) -> Forgotten | None:
    """Return the earliest forget that covers `target`, preferring one that is not reinstated."""
    rows = database.fetch_rows(
        """
        SELECT efface.get_receipts(ARRAY[position])::text, reinstated IS NOT NULL FROM (
            SELECT * FROM efface.fences WHERE digest = ANY (efface.get_fence_digests(%s, %s))
            ORDER BY reinstated IS NOT NULL, position LIMIT 1
        ) earliest WHERE efface.get_ticket() >= 0  -- An empty result needs verification too.
        """,
        *(target.digest, target.covering_digests),
    )
    return Forgotten(parse_receipt(rows[0][0]), rows[0][1]) if rows else None


def preview_target(database: Database, digest: Digest, emitted: EmittedDigests) -> Preview:
    """Return what a forget of `digest` would erase, without the counts of connected stores."""
    [row] = database.call_function("preview_forget", [digest], json.dumps(emitted))
    expired_count = database.call_function_value("count_expired_records", digest)
    return Preview(*row[:-1], connected={}, expired=expired_count)  # type: ignore[misc]


def preview_in_scopes(
    database: Database, digest: Digest, scope_numbers: list[int]
) -> tuple[int, int, int]:
    """Count the records, derived records and replicas in these scopes that a forget would erase."""
    [(records, derived, replicas)] = database.call_function(
        "preview_forget_in_scopes", digest, scope_numbers
    )
    return records, derived, replicas


def confirm_purge(
    database: Database,
    tenant: Digest,
    store: str,
    request_id: UUID,
    removed_count: int,
    actor: str | None,
) -> int | None:
    """Ack a request for a connected `store`. Returns its position, or None if it is unknown."""
    position: int | None = database.call_function_value(
        "confirm_purge", tenant, store, request_id, removed_count, actor
    )
    return position


def find_unfinished(database: Database, positions: list[int], *, scrubbed: bool) -> list[int]:
    """Return those of `positions` that are not held, and not yet erased or `scrubbed`."""
    return database.call_function_value("filter_unfinished_requests", positions, scrubbed) or []


def are_stalled(database: Database, positions: list[int]) -> bool:
    """Return whether the scrub of the requests at `positions` needs an operator's action."""
    return bool(database.call_function_value("are_stalled", positions))
