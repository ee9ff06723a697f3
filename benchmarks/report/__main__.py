"""`python -m benchmarks.report`."""

from pathlib import Path

import click

from benchmarks.helpers.figures import RESULTS_DIRECTORY, read_results
from benchmarks.report.page import PAGE_PATH, update_page


@click.command()
@click.option(
    "--results",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    default=RESULTS_DIRECTORY / "full.json",
    help="Default: benchmarks/results/full.json.",
)
@click.option(
    "--page",
    type=click.Path(dir_okay=False, path_type=Path),
    default=PAGE_PATH,
    help="Default: docs/reference/performance.md. The chart is written to the same directory.",
)
def main(results: Path, page: Path) -> None:
    """Rewrite the marked regions of a page, and leave the rest of it as it is."""
    for region in update_page(page, read_results(results)):
        click.echo(f"There are no results for the region {region}, so it stays as it was", err=True)
    click.echo(f"Wrote {page}")


main()
