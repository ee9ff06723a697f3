"""Random histories in two tenants, checked against the reference model."""

import csv
import io
import sys
import uuid
from collections import Counter

import psycopg
import pytest
from harness import QUICK_EMBEDDER, wait_until
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from memory_model import TenantModel

import efface
from efface.local.servers import Postgres

CONNECTED_TENANT = "shop"
TENANTS = [CONNECTED_TENANT, "clinic"]
TABLE_SETTINGS = f"""
[stores.users]
type = "postgres"
tenant = "{CONNECTED_TENANT}"
by = "subject"
url = "{{url}}"
table = "users"
column = "id"
scrub = false
"""
PEOPLE = ["ana", "bo", "cy"]
SCOPES = ["user:ana", "org:a", "org:b"]
ADDRESSES = [(scope, key) for scope in SCOPES for key in "xy"]
REASONS = ["CASE-1", "CASE-2"]
ADDRESS_WRAPPERS = ["mailto:{}", "A Name <{}>", "<{}>", "user:{}", " {}\u200e"]

addresses = st.sampled_from(ADDRESSES)
people = st.sampled_from(PEOPLE)
reasons = st.sampled_from(REASONS)
forms = st.integers(0, 8)
key_and_scope_targets = st.one_of(
    st.tuples(st.just("key"), addresses), st.tuples(st.just("scope"), st.sampled_from(SCOPES))
)


class Identifiers:
    """Maps the model's names to ids, scopes and reasons that no other history uses."""

    def __init__(self):
        unique_id = uuid.uuid4()
        self.suffix = suffix = unique_id.hex[:12]
        spellings = {
            "ana": [f"ana-{suffix}@example.com"],
            "bo": [f"bo-{suffix}@bücher.example", f"bo-{suffix}@xn--bcher-kva.example"],
            "cy": [str(unique_id), unique_id.hex],
        }
        self.stored_forms = {
            person: [*ids, *map(str.upper, ids)] for person, ids in spellings.items()
        }

    def format_stored_id(self, person, form):
        """Return an id as an application may store it: in any spelling and case."""
        return self.stored_forms[person][form % len(self.stored_forms[person])]

    def format_id(self, person, form=0):
        """Return an id as a caller may give it: also inside a wrapper, if it is an address."""
        stored_id = self.format_stored_id(person, form)
        return (
            ADDRESS_WRAPPERS[form - 4].format(stored_id)
            if form >= 4 and "@" in stored_id
            else stored_id
        )

    def format_reason(self, reason):
        return f"{reason}-{self.suffix}"

    def format_scope(self, scope, form=0):
        kind, _, name = scope.partition(":")
        return f"user:{self.format_id(name, form)}" if kind == "user" else f"{scope}-{self.suffix}"

    def format_address(self, address, form=0):
        return self.format_scope(address[0], form), address[1]

    def format_target(self, target, form):
        """Return `target` as the keyword arguments of `preview`, `lookup` and `reinstate`."""
        kind, name = target
        if kind == "key":
            return {"scope": self.format_scope(name[0], form), "key": name[1]}
        return {kind: (self.format_id if kind == "subject" else self.format_scope)(name, form)}


def run_both(model_operation, product_operation):
    """Return both results, or None twice if both operations raise the same error."""
    try:
        expected = model_operation()
    except efface.EffaceError as error:
        expected_error_type = type(error)
    else:
        return expected, product_operation()
    with pytest.raises(efface.EffaceError) as raised:
        product_operation()
    assert raised.type is expected_error_type
    return None, None


class History(RuleBasedStateMachine):
    """Both tenants use the same ids. The rules act on the current one, and invariants on both."""

    def __init__(self, stack, client, application_database):
        super().__init__()
        self.stack, self.application_database = stack, application_database
        application_database.execute("DELETE FROM users")
        self.ids = Identifiers()
        self.clients = {tenant: client.for_tenant(tenant) for tenant in TENANTS}
        self.models = {tenant: TenantModel() for tenant in TENANTS}
        self.request_ids = {tenant: [] for tenant in TENANTS}
        self.last_generation = 0
        self.select_tenant(CONNECTED_TENANT)

    def select_tenant(self, tenant):
        self.tenant, self.client, self.model = tenant, self.clients[tenant], self.models[tenant]
        self.has_table = tenant == CONNECTED_TENANT

    @initialize(tenant=st.sampled_from(TENANTS))
    def give_everyone_data(self, tenant):
        for person in PEOPLE:
            self.insert_table_row(person, 0)
        for tenant_name in TENANTS:
            self.select_tenant(tenant_name)
            for person, address in zip(PEOPLE, ADDRESSES[::2], strict=True):
                self.write(address, [person], None, False, False, False, 0)
            self.write(("org:a", "y"), None, [("org:b", "x")], False, False, False, 0)
            self.replicate(("user:ana", "x"), ("org:b", "y"), False)
        self.select_tenant(tenant)

    @rule(tenant=st.sampled_from(TENANTS))
    def switch_tenant(self, tenant):
        self.select_tenant(tenant)

    def record_generation(self, version, generation):
        if version:
            assert generation > self.last_generation
            version.generation = self.last_generation = generation

    @rule(
        address=addresses,
        subjects=st.none() | st.lists(people, max_size=2),
        sources=st.none() | st.lists(addresses, max_size=2),
        uses_expect=st.booleans(),
        has_ttl=st.booleans(),
        has_ticket=st.booleans(),
        form=forms,
    )
    def write(self, address, subjects, sources, uses_expect, has_ttl, has_ticket, form):
        previous, value = self.model.get_latest(address), f"word {self.last_generation}"
        uses_expect = uses_expect and previous is not None
        sources = sources and [source for source in sources if self.model.get_latest(source)]
        arguments = {"ttl": 3600} if has_ttl else {}
        if subjects is not None:
            arguments["subjects"] = [self.ids.format_id(person, form) for person in subjects]
        if sources is not None:
            arguments["sources"] = [self.ids.format_address(source, form) for source in sources]
        version, generation = run_both(
            lambda: self.model.write(
                address,
                value,
                subjects=subjects,
                sources=sources,
                uses_expect=uses_expect,
                has_ttl=has_ttl,
                has_ticket=has_ticket,
            ),
            lambda: self.client.write(
                *self.ids.format_address(address, form),
                value,
                expect=previous.generation if uses_expect else None,
                ticket=self.client.ticket() if has_ticket else None,
                **arguments,
            ),
        )
        self.record_generation(version, generation)

    @rule(address=addresses, form=forms)
    def overwrite_value_only(self, address, form):
        self.write(address, None, None, False, False, True, form)

    @rule(source=addresses, destination=addresses, has_ticket=st.booleans())
    def replicate(self, source, destination, has_ticket):
        if source == destination or not self.model.get_live(source):
            return
        scope, key = self.ids.format_address(destination)
        ticket = self.client.ticket() if has_ticket else None
        version, generation = run_both(
            lambda: self.model.replicate(source, destination, has_ticket=has_ticket),
            lambda: self.client.replicate(
                *self.ids.format_address(source), to=scope, as_key=key, ticket=ticket
            ),
        )
        self.record_generation(version, generation)

    @rule(address=addresses, is_swept=st.booleans())
    def expire(self, address, is_swept):
        if version := self.model.retire(address, "expired"):
            self.stack.expire_record(version.generation)
            if is_swept:
                self.stack.run_sql("SELECT efface.sweep_expired(1000)")

    @rule(address=addresses, form=forms)
    def delete(self, address, form):
        was_live = self.client.delete(*self.ids.format_address(address, form))
        assert was_live == bool(self.model.retire(address, "deleted"))

    @rule(person=people, form=forms)
    def insert_table_row(self, person, form):
        stored_id = self.ids.format_stored_id(person, form)
        self.application_database.execute("INSERT INTO users VALUES (%s, %s)", (stored_id, person))
        self.models[CONNECTED_TENANT].table_rows[person] += 1

    def check_receipt(self, receipt, expected):
        if not (self.has_table and receipt.kind == "forget_subject"):
            assert receipt.replayed == expected.is_repeat
        if receipt.replayed:
            assert expected.is_repeat
        else:
            assert receipt.records == expected.record_count
            assert (receipt.status == "held") == (receipt.held > 0)
            if expected.is_on_hold:  # The count also includes the plain ids that the hold keeps.
                assert receipt.held >= expected.held_count_range.start
            else:
                assert receipt.held in expected.held_count_range

    def wait_for_table(self, request_ids):
        """Wait for the table's acks. Supply, as the docs say to, any plain id that it lacks."""
        self.request_ids[self.tenant] += request_ids
        if not self.has_table:
            return
        while self.model.missing_ids:
            person = min(self.model.missing_ids)
            self.model.forget(("subject", person))
            receipt = self.client.forget_subject(self.ids.format_id(person), wait="fenced")
            request_ids = [*request_ids, receipt.id]
        for request_id in request_ids:
            wait_until(lambda id=request_id: "users" not in self.client.receipt(id).pending)

    @rule(key_or_scope=key_and_scope_targets, form=forms)
    def forget_key_or_scope(self, key_or_scope, form):
        self.forget(key_or_scope, form)

    @rule(person=people, form=forms)
    def forget_subject(self, person, form):
        self.forget(("subject", person), form)

    def forget(self, target, form):
        arguments = self.ids.format_target(target, form)
        assert self.client.preview(**arguments).records == self.model.count_live(target)
        method_name = "forget" if target[0] == "key" else f"forget_{target[0]}"
        receipt = getattr(self.client, method_name)(*arguments.values(), wait="fenced")
        expected = self.model.forget(target)
        self.check_receipt(receipt, expected)
        assert receipt.replayed or receipt.reason == expected.reason
        self.wait_for_table([receipt.id])

    @rule(rows=st.lists(st.tuples(people, forms), min_size=1, max_size=3))
    def forget_list(self, rows):
        ids = [self.ids.format_id(person, form) for person, form in rows]
        receipts = list(self.client.forget_subjects(ids, wait="fenced"))
        for (person, _), receipt in zip(rows, receipts, strict=True):
            self.check_receipt(receipt, self.model.forget(("subject", person)))
        self.wait_for_table([receipt.id for receipt in receipts])

    @rule(
        rows=st.dictionaries(people, forms, min_size=1, max_size=2),
        received=st.sampled_from(["", "2026-01-31"]),
        repeat=st.booleans(),
    )
    def forget_file(self, rows, received, repeat):
        """No row was received after an earlier request, so only `repeat` runs a covered one."""
        csv.writer(text := io.StringIO()).writerows(
            [("Subject", "Received")]
            + [(self.ids.format_id(person, form), received) for person, form in rows.items()]
        )
        file = efface.read_requests(text.getvalue().encode(), "requests.csv")
        people_by_row = dict(enumerate(rows, 2))
        covered_rows = [
            row for row, person in people_by_row.items() if self.model.is_covered(person)
        ]
        skipped_rows = [] if repeat else covered_rows
        preview = self.client.preview_batch(file, repeat=repeat)
        assert repeat or preview.covered == covered_rows
        for row in skipped_rows:
            self.check_has_data(people_by_row[row], row in preview.covered_with_data)

        batch = self.client.submit_batch(file, repeat=repeat)
        batch.wait("fenced")
        request_ids = []
        for outcome, receipt in zip(list(batch.outcomes()), batch, strict=True):
            assert outcome.covered == (outcome.row in skipped_rows)
            if outcome.covered:
                assert outcome.has_data == (outcome.row in preview.covered_with_data)
            else:
                expected = self.model.forget(("subject", people_by_row[outcome.row]))
                self.check_receipt(receipt, expected)
                request_ids.append(receipt.id)
        self.wait_for_table(request_ids)

    def check_has_data(self, person, has_data):
        """Rows under an alias, or rows that a hold kept from the request, may count or not."""
        target, table_rows = ("subject", person), self.model.table_rows
        if self.model.count_live(target) or (table_rows[person] and not self.model.holds):
            assert has_data
        elif not any(table_rows[alias] for alias in self.model.get_aliases(person)):
            assert not has_data

    @precondition(lambda self: self.model.fenced)
    @rule(data=st.data(), form=forms)
    def reinstate(self, data, form):
        self.reinstate_target(data.draw(st.sampled_from(sorted(self.model.fenced, key=str))), form)

    def reinstate_target(self, target, form):
        self.client.reinstate(**self.ids.format_target(target, form), reason="TEST")
        self.model.reinstate(target)

    @rule(person=people, hold_reasons=st.sets(reasons), is_linked=st.booleans(), data=st.data())
    def return_after_a_forget(self, person, hold_reasons, is_linked, data):
        """Run a sequence that single random steps rarely reach, ending in a file's rerun."""
        form, other_person = data.draw(forms), PEOPLE[PEOPLE.index(person) - 1]
        if is_linked:
            self.link([person, other_person], True, form)
        for reason in sorted(hold_reasons):
            self.hold(person, reason, form)
        self.forget_subject(person, form)
        self.reinstate_target(("subject", person), form)
        if not self.has_table or data.draw(st.booleans()):
            self.write(data.draw(addresses), [person], None, False, False, True, form)
        else:
            self.insert_table_row(person, form)
        self.forget_file({person: form}, "", repeat=False)
        if data.draw(st.booleans()):
            self.forget_file({person: form}, "", repeat=True)

    @rule(person=people, reason=reasons, form=forms)
    def hold(self, person, reason, form):
        hold = self.client.hold(
            self.ids.format_id(person, form), reason=self.ids.format_reason(reason)
        )
        assert hold.records in self.model.hold(person, reason)

    @precondition(lambda self: self.model.holds)
    @rule(data=st.data(), reason=reasons, form=forms)
    def release_a_held_person(self, data, reason, form):
        person, _ = data.draw(st.sampled_from(sorted(self.model.holds)))
        self.release(person, reason, form)

    def release(self, person, reason, form):
        subject = self.ids.format_id(person, form)
        count_range, receipt = run_both(
            lambda: self.model.release(person, reason),
            lambda: self.client.release(
                subject, reason=self.ids.format_reason(reason), wait="fenced"
            ),
        )
        if count_range:
            assert (receipt.records if receipt else 0) in count_range
        self.wait_for_table([receipt.id] if receipt else [])

    @rule(pair=st.permutations(PEOPLE), confirm=st.booleans(), form=forms)
    def link(self, pair, confirm, form):
        ids = [self.ids.format_id(person, form) for person in pair[:2]]
        expected, receipt = run_both(
            lambda: self.model.link(*pair[:2], confirm=confirm),
            lambda: self.client.link(*ids, confirm=confirm, wait="fenced"),
        )
        assert bool(receipt) == bool(expected)
        if expected and not expected.is_repeat:
            self.check_receipt(receipt, expected)
        self.wait_for_table([receipt.id] if receipt else [])

    @precondition(lambda self: self.model.alias_groups)
    @rule(person=people, form=forms)
    def unlink(self, person, form):
        subject = self.ids.format_id(person, form)
        run_both(lambda: self.model.unlink(person), lambda: self.client.unlink(subject))

    def check_address(self, tenant, address):
        version, record = run_both(
            lambda: self.models[tenant].read(address),
            lambda: self.clients[tenant].read(*self.ids.format_address(address)),
        )
        if version:
            assert (record.value, record.generation) == (version.value, version.generation)
            assert (record.expires_at is not None) == version.has_expiry

    @invariant()
    def check_reads(self):
        for tenant in TENANTS:
            for address in ADDRESSES:
                self.check_address(tenant, address)

    @invariant()
    def check_table(self):
        rows = self.application_database.execute("SELECT person FROM users")
        assert Counter(person for (person,) in rows) == self.models[CONNECTED_TENANT].table_rows

    def finish_history(self):
        """Release every hold, and check that all requests finish and leave nothing in a store."""
        while self.model.holds:
            self.release(*min(self.model.holds), 0)
        assert [hold for hold in self.client.holds() if self.ids.suffix in hold.reason] == []
        for request_id in self.request_ids[self.tenant]:
            assert self.client.receipt(request_id, wait="erased").has_reached("erased")
        self.client.sync()
        forgotten = {v.generation for v in self.model.versions if v.state == "forgotten"}
        for scope in SCOPES:
            scope_name = self.ids.format_scope(scope)
            live_keys = {key for key in "xy" if self.model.get_live((scope, key))}
            for mode in ("keyword", "vector"):
                hits = self.client.search(scope_name, "word", mode=mode)
                assert {hit.key for hit in hits} == live_keys
            for generations in self.stack.read_store_generations(self.client, scope_name).values():
                assert generations.isdisjoint(forgotten)

    def teardown(self):
        if sys.exception() is None:  # After a failure, the model no longer describes the tenant.
            for tenant in TENANTS:
                self.select_tenant(tenant)
                self.finish_history()
            self.check_reads()
            self.check_table()


@pytest.fixture
def application_url(tmp_path):
    """The URL of an application's own Postgres, which has the connected table."""
    postgres = Postgres(tmp_path / "application", {"shared_buffers": "16MB", "fsync": "off"})
    postgres.start()
    try:
        with psycopg.connect(postgres.url) as connection:
            connection.execute("CREATE TABLE users (id text, person text)")
        yield postgres.url
    finally:
        postgres.stop()


def test_random_histories_agree_with_the_model(new_stack, application_url):
    stack = new_stack(QUICK_EMBEDDER + TABLE_SETTINGS.format(url=application_url)).start()
    with (
        stack.connect(CONNECTED_TENANT) as client,
        psycopg.connect(application_url, autocommit=True) as application_database,
    ):
        run_state_machine_as_test(
            seed(20270105)(lambda: History(stack, client, application_database)),
            settings=settings(
                max_examples=40,
                stateful_step_count=40,
                phases=[Phase.generate],  # Shrinking on real servers outlasts the test's timeout.
                deadline=None,
                database=None,
                suppress_health_check=list(HealthCheck),
            ),
        )
