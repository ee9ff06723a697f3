"""Status, audits and certificates."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from efface.client.batches import BatchOperations
from efface.client.session import check_timeout
from efface.scrub_limits import fetch_limit_claims
from efface_registry.config import keys
from efface_registry.models import EmptyForgets
from efface_registry.repositories import audits, scrubs
from efface_registry.repositories.status import read_status
from efface_registry.status_models import Status, StoreStatus
from efface_registry.store_models import Finding

LAG_SECONDS = 60
"""A store whose oldest unacked request is this old is lagging."""
_HEARTBEAT_TIMEOUT_SECONDS = 12

FINDINGS = {
    "orphans": "entries of forgotten or unknown generations",
    "missing": "live records that it does not hold",
    "miscounted_scopes": "scopes in which its count differs from the primary's",
    "damaged_scopes": "scopes whose files cannot be read",
    "damaged_pages": "pages of its keyring that were damaged, which its worker replaces",
    "unreadable": "live records whose keys are destroyed, after a restore from too old a backup",
    "ledger_broken_at": "the position at which the ledger's hash chain breaks",
    "lagging": "requests or deletions that it has not finished: see `efface status`",
    "unusable": "its connector fails its check: see `efface doctor`",
    "drift": "its erasure plan does not fit its database: see `efface plan check`",
    "forgotten_people": "forgotten people whom it holds: run `efface stores reapply STORE`",
    "unlisted": "listing its ids failed, so it may hold forgotten people: see `efface status`",
    "unanswered": "its worker did not finish the audit, so nothing is known of it",
}


@dataclass(frozen=True, slots=True)
class Audit:
    findings: list[Finding]
    """The problems that remain. It is empty if there are none."""
    repaired: list[Finding]
    found_nothing: EmptyForgets
    found_only_expired: EmptyForgets
    unscanned: dict[str, str] = field(default_factory=dict)
    """This tenant's connected stores that were not searched for forgotten people, and why."""


class AuditOperations(BatchOperations):
    def status(self) -> Status:
        """Return the watermarks and every store's state, for the whole installation."""
        return read_status(self._database)

    def audit(self, *, repair: bool = False, timeout: float | None = 3600) -> Audit:
        """Make every store compare its contents with the registry, and return the findings.

        A connected store is searched for forgotten people, whom `reapply` erases. `repair` purges
        orphans and indexes missing records, then audits again. A store that has not finished after
        `timeout` seconds is reported as `unanswered`.
        """
        deadline = time.monotonic() + check_timeout(timeout)
        findings = initial_findings = self._run_audit(repair, deadline)
        if repair and initial_findings:
            self._wait_for_repair(deadline)
            findings = self._run_audit(False, deadline)
        remaining = {(finding.store, finding.kind) for finding in findings}
        repaired = [
            finding
            for finding in initial_findings
            if (finding.store, finding.kind) not in remaining
        ]
        count_forgets = partial(audits.count_empty_forgets, self._database, self._digests.tenant)
        unscanned = {
            state.name: state.unscanned_reason
            for state in audits.list_connector_states(self._database, self._digests.tenant)
            if state.unscanned_reason
        }
        return Audit(
            findings, repaired, count_forgets("absent"), count_forgets("ttl_expired"), unscanned
        )

    def _run_audit(self, repair: bool, deadline: float) -> list[Finding]:
        audit_number = audits.open_audit(self._database, repair)
        for stores in self._poll_stores(deadline):
            unaudited = audits.find_unaudited_instances(self._database, audit_number)
            if not any(store.name in unaudited for store in stores):
                break
        status = self.status()
        return [
            describe_finding(store.name, kind, count)
            for store in (status.primary, *status.stores.values())
            for kind, count in _get_findings(store, is_audited=store.name not in unaudited).items()
        ]

    def _wait_for_repair(self, deadline: float) -> None:
        """Wait until the work that a repair queued is indexed and scrubbed, or `deadline`."""
        scrubs.open_scrub_epoch(self._database, force=False)
        for stores in self._poll_stores(deadline):
            if not any(
                not store.failing
                and (store.to_index or store.rounds_to_scrub > bool(store.residue))
                for store in stores
            ):
                return

    def _poll_stores(self, deadline: float) -> Iterator[list[StoreStatus]]:
        """Repeatedly yield the stores whose workers may be running, until `deadline`."""
        started_at = time.monotonic()
        while True:
            status, elapsed = self.status(), time.monotonic() - started_at
            stores = (status.primary, *status.stores.values())
            yield [store for store in stores if store.alive or elapsed < _HEARTBEAT_TIMEOUT_SECONDS]
            if time.monotonic() > deadline:
                return
            time.sleep(min(0.25, 0.02 + elapsed / 20))

    def certificate(self, id: str) -> str:
        """Return a signed statement, as a compact JWS, of what the request or batch `id` did.

        Raises MemoryNotFound if this tenant has no such id, CascadeIncomplete if it is not erased
        yet, and SetupError if the signing key cannot be read.
        """
        from efface import certificates

        if (batch := self._find_batch(id)) is not None:
            claims = certificates.build_batch_claims(batch)
            claims |= fetch_limit_claims(self.session, batch.summary())
        else:
            receipt = self.receipt(id)
            claims = certificates.build_request_claims(receipt)
            claims |= fetch_limit_claims(self.session, receipt)
        return certificates.sign_claims(claims, keys.read_signing_key(self.session.settings))

    def public_key(self) -> str:
        """Return the PEM key that verifies this installation's certificates.

        Raises SetupError if the signing key cannot be read.
        """
        from efface import certificates

        return certificates.get_public_pem(keys.read_signing_key(self.session.settings))


def describe_finding(store: str, kind: str, count: int) -> Finding:
    return Finding(store, kind, count, FINDINGS.get(kind, kind).replace("STORE", store))


def _get_findings(store: StoreStatus, *, is_audited: bool) -> dict[str, int]:
    findings = dict(store.findings) if is_audited else {"unanswered": 1}
    pending_count = store.pending + store.to_purge
    if pending_count and (not is_audited or store.failing or store.lag_seconds > LAG_SECONDS):
        findings["lagging"] = pending_count
    return findings
