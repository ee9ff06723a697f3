"""`python -m benchmarks`."""

import secrets
from pathlib import Path

import click

from benchmarks.helpers import runner
from benchmarks.helpers.figures import RESULTS_DIRECTORY, read_results
from benchmarks.report.page import PAGE_PATH, update_page


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(runner.list_suites()), metavar="[SUITE]...")
@click.option("--scale", type=click.Choice(["small", "full"]), default="small", show_default=True)
@click.option("--seed", type=click.IntRange(0), help="Default: a random seed.")
@click.option(
    "--data",
    "data_path",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="A JSON Lines file of your own memories, as `efface load` reads it.",
)
@click.option(
    "--results",
    "results_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to merge figures into. Default: benchmarks/results/SCALE.json.",
)
@click.option(
    "--report",
    "writes_report",
    is_flag=True,
    help="Then write the figures to docs/reference/performance.md.",
)
def main(
    suites: tuple[str, ...],
    scale: str,
    seed: int | None,
    data_path: Path | None,
    results_path: Path | None,
    writes_report: bool,
) -> None:
    """Run the named suites, or all of them."""
    seed = secrets.randbelow(10**6) if seed is None else seed
    results_path = results_path or RESULTS_DIRECTORY / f"{scale}.json"
    failed_suites = []
    for suite in suites or runner.list_suites():
        click.secho(f"{suite} ({scale}, seed {seed})", bold=True)
        if not runner.run_suite(suite, scale, seed, data_path, results_path):
            failed_suites.append(suite)
    click.echo(f"The figures are in {results_path}")
    if writes_report:
        update_page(PAGE_PATH, read_results(results_path))
        click.echo(f"Wrote {PAGE_PATH}")
    if failed_suites:
        raise click.ClickException(f"These suites did not finish: {', '.join(failed_suites)}")
