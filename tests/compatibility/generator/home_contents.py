"""Fills a home through the released client, and records what that client returns."""

import uuid
from collections import defaultdict
from datetime import timedelta

import faiss
import numpy
from harness import QUICK_EMBEDDER
from whoosh import fields, index

import efface

SETTINGS = f"""{QUICK_EMBEDDER}
[stores.contacts]
type = "whoosh"
tenant = "shop"
by = "subject"
path = "application/contacts"
field = "email"

[stores.chunks]
type = "faiss"
tenant = "shop"
by = "reference"
path = "application/chunks.faiss"
"""
CENTURY = timedelta(days=36_500)
DIMENSION = 384
CUSTOMERS = ("ana", "bo", "erased", "returned", "held", "listed", "queued", "open", "tracked")
REFERENCES = {f"{name}@example.com": number for number, name in enumerate(CUSTOMERS, 101)}
ID_ROLES = (
    *("read", "overwrite", "forget_by_canonical_id", "forget_by_stored_id"),
    *("fenced", "fenced_key", "held", "held_without_records"),
)


def build_id_forms(role):
    """Return {form: (id as the release stored it, canonical id)}, for people unique to `role`."""
    templates = {
        "mailto": "mailto:{}",
        "display_name": "Ana Lund <{}>",
        "angle_brackets": "<{}>",
        "left_to_right_mark": "{}\u200e",
        "user_prefix": "user:{}",
    }
    forms = {
        form: (template.format(address), address)
        for form, template in templates.items()
        for address in [f"{role}.{form}@example.com"]
    }
    forms["punycode"] = f"{role}@xn--bcher-kva.example", f"{role}@bücher.example"
    for form, convert_case in (("hyphenless_lower", str.lower), ("hyphenless_upper", str.upper)):
        person = uuid.uuid5(uuid.NAMESPACE_OID, f"{role}.{form}")
        forms[form] = convert_case(person.hex), str(person)
    forms["address_among_text"] = f"{role}.text@example.com (work)", None
    return forms


class HomeContents:
    """`expectations["records"]` lists the records that no test changes."""

    def __init__(self, stack):
        self.stack = stack
        self.expectations = defaultdict(list, references=REFERENCES)

    def create_connected_stores(self):
        directory = self.stack.home / "application"
        (directory / "contacts").mkdir(parents=True)
        schema = fields.Schema(email=fields.ID(stored=True), note=fields.TEXT)
        with index.create_in(directory / "contacts", schema).writer() as writer:
            for address in REFERENCES:
                writer.add_document(email=address, note="Prefers to be called")
        chunks = faiss.index_factory(len(REFERENCES), "IDMap,Flat")
        vectors = numpy.eye(len(REFERENCES), dtype="float32")
        chunks.add_with_ids(vectors, numpy.array(list(REFERENCES.values())))
        faiss.write_index(chunks, str(directory / "chunks.faiss"))

    def add_finished_work(self):
        with self.stack.connect("shop") as shop:
            clinic, closed = shop.for_tenant("clinic"), shop.for_tenant("closed")
            self._add_records(shop, clinic)
            self._add_id_forms(clinic)
            closed.write("user:ana@example.com", "diet", "The tenant's only record")
            shop.sync()
            self._add_receipt(closed, closed.forget_subject("ana@example.com"))
            self._add_forgets(shop)
            self._add_holds(shop)
            revoked_token = shop.create_token("admin")
            shop.revoke_token(revoked_token.id)
            self.expectations |= {
                "public_key": shop.public_key(),
                "token": shop.create_token("admin", name="billing-api").token,
                "revoked_token": revoked_token.token,
                "holds": shop.holds(),
            }
            shop.sync()
            if findings := shop.audit().findings:
                raise RuntimeError(f"The audit of the released home failed: {findings}")

    def add_unfinished_work(self):
        with self.stack.connect("shop") as shop:
            self._write_record(shop, "org:acme", "unindexed", "Written as the workers stopped")
            self.expectations["unindexed_text"] = self.expectations["records"][-1]["text"]
            self.expectations["open_request"] = shop.forget_subject(
                "open@example.com", wait="fenced"
            ).id
            file = efface.read_requests(
                b"Email,Received\nqueued@example.com,2026-12-01\nnobody@example.com,2026-12-02\n"
            )
            self.expectations["queued_batch"] = shop.submit_batch(file, case="DSR-9").summary()
        self.expectations["ledger"] = self.stack.cli_json("ledger", "verify")

    def _write_record(self, client, scope, key, text, *, own_vector=False, **options):
        """Write a record that has a keyword of its own, and expect it to stay."""
        number = len(self.expectations["records"])
        text = f"{text} keyword{number:03}"
        vector = numpy.eye(DIMENSION)[number].tolist() if own_vector else None
        value = {"text": text, "tags": [True, None]} if own_vector else text
        client.write(scope, key, value, vector=vector, **options)
        self._expect_record(client, scope, key, text, number if own_vector else None)

    def _expect_record(self, client, scope, key, text, vector_axis=None):
        self.expectations["records"].append(
            {"tenant": client.tenant, "scope": scope, "key": key, "text": text}
            | {"vector_axis": vector_axis, "record": client.read(scope, key)}
        )

    def _add_receipt(self, client, receipt):
        self.expectations["requests"].append(
            {"tenant": client.tenant, "receipt": client.receipt(receipt.id, "scrubbed")}
            | {"certificate": client.certificate(receipt.id)}
        )

    def _add_records(self, shop, clinic):
        ana, bo = "ana@example.com", "bo@example.com"
        for address, reference in REFERENCES.items():
            shop.write(f"user:{address}", "plan", "Annual plan")
            shop.track("chunks", [reference], subjects=[address])
        shop.write(f"user:{ana}", "diet", "An overwritten diet")
        self._write_record(shop, f"user:{ana}", "diet", "Allergic to peanuts")
        diet_text = self.expectations["records"][-1]["text"]
        shop.replicate(f"user:{ana}", "diet", to="team:kitchen")
        self._expect_record(shop, "team:kitchen", "diet", diet_text)
        self._write_record(shop, "org:acme", "menu", "No nuts", sources=[(f"user:{ana}", "diet")])
        self._write_record(shop, "org:acme", "call", "Αθήνα, Łódź, 東京", subjects=[ana, bo])
        self._write_record(shop, f"user:{bo}", "photo", "A portrait", own_vector=True)
        self._write_record(shop, "session:long", "cart", "Two lamps", ttl=CENTURY)
        self._write_record(clinic, f"user:{ana}", "diet", "Low sodium")
        self._write_record(clinic, "user:erased@example.com", "scan", "X-ray", own_vector=True)
        shop.set_ttl("cache:prices", CENTURY)
        shop.write("session:short", "cart", "An expired cart", ttl=0.001)
        shop.write("org:acme", "deleted", "A deleted note")
        shop.delete("org:acme", "deleted")

        # One record for each way in which a forget of tracked@example.com reaches a record.
        source = "user:tracked@example.com", "plan"
        shop.write("org:lineage", "derived", "A summary", sources=[source])
        shop.write("org:lineage", "derived-twice", "Digest", sources=[("org:lineage", "derived")])
        shop.write("org:lineage", "shared", "A meeting", subjects=["tracked@example.com", bo])
        shop.replicate(*source, to="org:lineage", as_key="replica")
        shop.write("org:lineage", "alias", "An invoice", subjects=["1001"])
        shop.link("tracked@example.com", "1001")

    def _add_forgets(self, shop):
        shop.write("org:acme", "secret", "A forgotten key")
        shop.write("team:gone", "note", "A forgotten scope")
        self._add_receipt(shop, shop.forget("org:acme", "secret"))
        self._add_receipt(shop, shop.forget_scope("team:gone"))
        self._add_receipt(shop, shop.forget_subject("erased@example.com", case="DSR-1"))
        self._add_receipt(shop, shop.forget_subject("returned@example.com", case="DSR-2"))
        shop.reinstate(subject="returned@example.com", reason="NEW-CONSENT")
        self._write_record(shop, "user:returned@example.com", "plan", "New", ticket=shop.ticket())
        batch = shop.forget_subjects(["listed@example.com", "typo"], wait="scrubbed", case="DSR-3")
        self.expectations["finished_batch"] = {
            "summary": {
                name: getattr(batch.summary(), name)
                for name in ("id", "status", "case", "requests", "records", "matched_nothing")
            },
            "outcomes": list(batch.outcomes()),
            "certificate": shop.certificate(batch.id),
        }

    def _add_holds(self, shop):
        shop.hold("held@example.com", reason="CASE-1")
        shop.hold("held@example.com", reason="CASE-2")
        shop.hold("bo@example.com", reason="CASE-3")
        receipt = shop.forget_subject("held@example.com", received="2026-11-15", law="ccpa")
        self.expectations["held_request"] = {"id": receipt.id, "clock": shop.extend(receipt.id)}

    def _add_id_forms(self, clinic):
        """Store people under ids that the release took literally, in a scope and as a subject."""
        id_forms = self.expectations["id_forms"] = defaultdict(dict)
        for role in ID_ROLES:
            for form, (stored_id, canonical_id) in build_id_forms(role).items():
                id_forms[form][role] = {"stored_id": stored_id, "canonical_id": canonical_id}
                if role != "held_without_records":
                    clinic.write(f"user:{stored_id}", "note", f"Own note {form}")
                    clinic.write("org:ward", f"{role}.{form}", "Ward note", subjects=[stored_id])
                if role == "fenced":
                    clinic.forget_subject(stored_id)
                elif role == "fenced_key":
                    clinic.forget(f"user:{stored_id}", "note")
                elif role.startswith("held"):
                    clinic.hold(stored_id, reason=f"{role}.{form}")
