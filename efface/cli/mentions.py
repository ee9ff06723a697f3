"""Showing mentions, and the preview of `efface forget --subject ID --include-mentions`."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

import click

import efface
from efface.cli.command import Invocation

_PREVIEW_ITEM_COUNT = 20


def preview_mentions(
    invocation: Invocation,
    subject: str,
    terms: Sequence[str],
    id_type: str | None,
    *,
    dry_run: bool,
) -> None:
    """Show what a forget of `subject` with its mentions would erase. Unless `dry_run`, confirm."""
    from efface.cli import display

    client = invocation.connect()
    preview = client.preview(subject=subject, id_type=id_type)
    mentions = client.find_mentions(subject, terms, limit=_PREVIEW_ITEM_COUNT, id_type=id_type)

    def print_preview() -> None:
        print_mentions(mentions, display.get_preview_fields(preview))

    if dry_run:
        invocation.show({"preview": preview, "mentions": mentions}, print_preview)
        warn_about_unsearched_ids(mentions)
        return
    with redirect_stdout(sys.stderr if invocation.json else sys.stdout):
        print_preview()
    warn_about_unsearched_ids(mentions)
    if not sys.stdin.isatty():
        raise efface.InvalidInput("Nothing was erased: without a terminal, confirm with --yes")
    records = display.format_count(preview.erasable + mentions.erasable, "record")
    tenant = display.escape_text(client.tenant)
    click.confirm(f"\nErase {records} of tenant {tenant}, for good?", abort=True, err=True)


def get_mention_fields(counts: efface.MentionCounts) -> dict[str, object]:
    return {
        "Other records that mention them": counts.records,
        "  further records derived from those": counts.derived,
        "  about someone else": counts.shared,
        "  that a hold would keep": counts.held,
        "Records scanned": counts.scanned,
    }


def warn_about_unsearched_ids(counts: efface.MentionCounts) -> None:
    from efface.cli import display

    causes = {
        "too short to identify anyone in text": counts.skipped_ids,
        "linked, and known only as a digest": counts.unknown_aliases,
    }
    for cause, id_count in causes.items():
        if id_count:
            display.warn(
                f"NOT SEARCHED FOR: {display.format_count(id_count, 'id')} ({cause}). "
                "To search for one, give it as --term, with --subject."
            )


def print_mentions(mentions: efface.Mentions, fields: dict[str, object] | None = None) -> None:
    from efface.cli import display

    if mentions.items:
        display.print_table(
            ("Scope", "Key", "Match", "Value"),
            [
                (
                    *(item.scope, item.key),
                    f"{'id' if item.has_identifier else 'term'} in {', '.join(item.fields)}",
                    item.excerpt,
                )
                for item in mentions.items
            ],
        )
        if (unlisted_count := mentions.records - len(mentions.items)) > 0:
            click.echo(f"{unlisted_count:,} more: see `efface mentions --limit`.")
        click.echo()
    display.print_fields((fields or {}) | get_mention_fields(mentions))
