"""The headings and assertions of the demo."""

import click

import efface


def print_heading(title: str) -> None:
    click.secho(f"\n{title}", bold=True, fg="cyan")


def require_condition(condition: object, failure: str) -> None:
    if not condition:
        raise efface.EffaceError(f"The demo failed: {failure}")
