"""A demonstration of erasure on sample data, through the public API, in a temporary home."""

import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.resources import files
from pathlib import Path
from typing import Any

import click

import efface
from efface.cli import display
from efface.cli.demo import shop
from efface.cli.demo.decryption import DumpRow, decrypt_dump, dump_contents
from efface.cli.demo.output import print_heading, require_condition
from efface.diagnostics import residue
from efface.local import stack
from efface_registry.encryption import Contents

ANA, RAVI = "ana.quintaneiro@example.com", "ravi.deshmukh@example.com"
FORGOTTEN_WORDS = ("quintaneiro", "peanuts", "Thistlewick", "deshmukh")
KEPT_WORD = "bicycle"
_DERIVED_FROM_ANA = {("org:acme", "catering"), ("team:kitchen", "allergy-1")}
_QUERY = "Does anyone have a nut allergy?"
_MODEL_DOWNLOAD_TIMEOUT_SECONDS = 600


def run_demo(*, quiet: bool) -> dict[str, Any]:
    """Run the demo and return its results. Progress goes to stdout, or to stderr if `quiet`."""
    with redirect_stdout(sys.stderr if quiet else sys.stdout), _create_temporary_home() as home:
        print_heading("Starting a private Postgres, Redis and Celery workers")
        shop_path = shop.create_shop(home)
        stack.start_stack(home)
        with efface.connect(home, shop.TENANT, new_tenant=True) as shop_client:
            shop_results = shop.erase_customer(shop_client, shop_path)
        with efface.connect(home, "default", new_tenant=True) as memory:
            _write_sample(memory)
            before = _scan_residue(home)
            dump = dump_contents(home)
            decrypted_before = decrypt_dump(dump, home)
            receipts = _forget_subjects(memory)
            refusal = _attempt_late_write(memory)
            scanned = _compare_scans(before, _scan_residue(home))
            certificate = _verify_certificate(memory, receipts[0])
            decrypted = _compare_decryptions(dump, decrypted_before, decrypt_dump(dump, home))
        click.echo("\nNext: `efface up` starts a stack of your own.")
    results = {"receipts": receipts, "late_write": refusal, "residue": scanned}
    return results | certificate | {"decrypted": decrypted, "shop": shop_results}


@contextmanager
def _create_temporary_home() -> Iterator[Path]:
    # The user's own settings would point the demo at their real database.
    for name in [name for name in os.environ if name.startswith("EFFACE_")]:
        if name != "EFFACE_MODEL":
            del os.environ[name]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="efface-demo-") as directory:
        try:
            yield Path(directory).resolve()
        finally:
            stack.stop_stack(Path(directory))


def _show_search(memory: efface.Client) -> list[str]:
    hits = memory.search("org:acme", _QUERY, limit=3)
    display.print_table((f"org:acme: {_QUERY}", ""), [(hit.key, hit.value) for hit in hits])
    return [hit.key for hit in hits]


def _write_sample(memory: efface.Client) -> None:
    print_heading("Remembering a conversation, notes drawn from it, and summaries drawn from those")
    lines = (files(__name__) / "sample.jsonl").read_text("utf-8").splitlines()
    result = memory.write_many(map(json.loads, lines))
    memory.replicate(f"user:{ANA}", "diet", to="team:kitchen", as_key="allergy-1")
    with display.show_progress("Indexing (the first run downloads a 23 MB model)", None):
        memory.sync(timeout=_MODEL_DOWNLOAD_TIMEOUT_SECONDS)
    click.echo(f"{result.written} records, and a replica of Ana's allergy in team:kitchen.\n")
    require_condition("catering" in _show_search(memory), "search did not find the summary")


def _forget_subjects(memory: efface.Client) -> list[efface.Receipt]:
    print_heading("Forgetting Ana and Ravi")
    receipts = list(memory.forget_subjects([ANA, RAVI], wait="scrubbed", case="DEMO-1"))
    display.print_table(
        ("", "Status", "Records", *(store.store for store in receipts[0].stores)),
        [
            (
                name,
                receipt.status,
                receipt.records,
                *(store.outcome for store in receipt.stores),
            )
            for name, receipt in zip(("Ana", "Ravi"), receipts, strict=True)
        ],
    )
    status = memory.status()
    click.echo(f"\nEvery store has answered: the watermark is at {status.watermark}.")
    click.echo("The summary that drew on Ana's allergy went with her:\n")
    require_condition("catering" not in _show_search(memory), "search still finds the summary")
    return receipts


def _attempt_late_write(memory: efface.Client) -> str:
    print_heading("A late write about Ana arrives from some queue")
    try:
        memory.write("org:acme", "reminder", "Ana cannot eat peanuts", subjects=[ANA])
    except efface.MemoryForgotten as refusal:
        click.echo(f"MemoryForgotten: {refusal}")
        return type(refusal).__name__
    raise efface.EffaceError("The demo failed: the late write was accepted")


def _scan_residue(home: Path) -> Callable[[str], dict[str, int]]:
    words = (*FORGOTTEN_WORDS, KEPT_WORD)
    matches = residue.scan_home(
        home, {spelling.encode() for word in words for spelling in (word, word.lower())}
    )
    return lambda word: matches[word.encode()] | matches[word.lower().encode()]


def _compare_scans(
    before: Callable[[str], dict[str, int]], after: Callable[[str], dict[str, int]]
) -> dict[str, Any]:
    print_heading(
        "Searching the raw bytes: every file, Postgres's statistics, the lexicon, the broker"
    )
    words = (*FORGOTTEN_WORDS, KEPT_WORD)
    display.print_table(
        ("Word", "Before the forget", "After"),
        [
            (
                word + " (Will's, so it stays)" * (word == KEPT_WORD),
                *(", ".join(sorted(scan(word))) or "nowhere" for scan in (before, after)),
            )
            for word in words
        ],
    )
    require_condition(
        all(map(before, words)) and after(KEPT_WORD), "the scan cannot see what is there"
    )
    require_condition(not any(map(after, FORGOTTEN_WORDS)), "forgotten bytes remain")
    return {word: {"before": dict(before(word)), "after": dict(after(word))} for word in words}


def _verify_certificate(memory: efface.Client, receipt: efface.Receipt) -> dict[str, str]:
    print_heading("Ana's certificate, verified with nothing but the public key")
    certificate, key = memory.certificate(receipt.id), memory.public_key()
    claims = efface.verify(certificate, key)
    display.print_fields({name: claims[name] for name in ("id", "status", "records", "hash")})
    return {"certificate": certificate, "public_key": key}


def _compare_decryptions(
    dump: list[DumpRow], before: dict[int, Contents], after: dict[int, Contents]
) -> dict[str, dict[str, int]]:
    print_heading("Decrypting a dump from before the forget, with the seeds in the keyring's files")
    require_condition(
        dump and len(before) == len(dump), "the dump cannot be decrypted before the forget"
    )
    counts: dict[str, dict[str, int]] = {}
    for generation, contents in before.items():
        owner = "Ana" if _is_about(contents, ANA) else "Ravi" if _is_about(contents, RAVI) else ""
        count = counts.setdefault(owner or "Others", {"before": 0, "after": 0})
        count["before"] += 1
        count["after"] += generation in after
    display.print_table(
        ("Records of", "Decrypted before the forget", "After"),
        [(owner, count["before"], count["after"]) for owner, count in counts.items()],
    )
    require_condition(
        counts["Others"]["after"] == counts["Others"]["before"], "a kept record is lost"
    )
    require_condition(
        len(after) == counts["Others"]["after"], "a forgotten record can still be decrypted"
    )
    click.echo("\nTheir keys are destroyed, so the keyring opens their records in no backup.")
    return counts


def _is_about(contents: Contents, subject: str) -> bool:
    return subject in contents.decode_subjects() or (
        subject == ANA and (contents.scope, contents.key) in _DERIVED_FROM_ANA
    )
