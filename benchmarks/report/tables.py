"""Results as Markdown."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from benchmarks.helpers.figures import Figure, SuiteResult, format_number


def format_suite(name: str, result: SuiteResult) -> str:
    parts = [
        _format_column_table([figure for figure in result.figures if figure.column]),
        _format_list_table([figure for figure in result.figures if not figure.column]),
        "\n".join(f"- {figure.label}: {figure.note}" for figure in result.figures if figure.note),
        f"**This suite stopped early: {result.failure}.**" if result.failure else "",
        f"`python -m benchmarks {name} --scale {result.scale} --seed {result.seed}`, {result.date}",
    ]
    return "\n\n".join(filter(None, parts))


def format_headlines(figures: Iterable[Figure]) -> str:
    rows = [
        (
            ", ".join(filter(None, (figure.name, figure.column))),
            *(figure.baseline, figure.amount, figure.target.replace(f" {figure.unit}", "", 1)),
            _format_verdict(figure),
        )
        for figure in figures
    ]
    return _format_table(("Work", "Against", "Measured", "Target", ""), rows)


def format_targets(results: Collection[SuiteResult]) -> str:
    """Return a table of the missed targets. Met targets appear in their suites' tables."""
    targeted_figures = [
        (result.title, figure) for result in results for figure in result.figures if figure.target
    ]
    rows = [
        (title, figure.label, figure.amount, figure.target, _format_verdict(figure))
        for title, figure in targeted_figures
        if not figure.is_met
    ]
    met_count = sum(figure.is_met for _, figure in targeted_figures)
    summary = f"Targets met: {met_count} of {len(targeted_figures)}."
    if failed_titles := [result.title for result in results if result.failure]:
        summary += (
            f" Others went unmeasured, in suites that stopped early: {'; '.join(failed_titles)}."
        )
    return (
        f"{summary}\n\n{_format_table(('Suite', 'Work', 'Measured', 'Target', ''), rows)}".strip()
    )


def format_machine(results: Iterable[SuiteResult]) -> str:
    """Return a table of every machine and version that the suites ran on."""
    properties = defaultdict[str, set[str]](set)
    for result in results:
        for name, value in result.machine.items():
            properties[name].add(value)
    rows = [(name, "; ".join(sorted(values))) for name, values in properties.items()]
    return _format_table(("Measured with", ""), rows)


def _format_column_table(figures: Sequence[Figure]) -> str:
    columns = list(dict.fromkeys(figure.column for figure in figures))
    rows = defaultdict[str, dict[str, str]](dict)
    for figure in figures:
        verdict = f" ({_format_verdict(figure)})" if figure.target else ""
        rows[f"{figure.name} ({figure.unit})"][figure.column] = (
            format_number(figure.value) + verdict
        )
    cells = [(name, *(row.get(column, "") for column in columns)) for name, row in rows.items()]
    return _format_table(("", *columns), cells)


def _format_list_table(figures: Sequence[Figure]) -> str:
    if not any(figure.target for figure in figures):
        return _format_table(
            ("", "Measured"), [(figure.label, figure.amount) for figure in figures]
        )
    rows = [
        (figure.label, figure.amount, figure.target, _format_verdict(figure)) for figure in figures
    ]
    return _format_table(("", "Measured", "Target", ""), rows)


def _format_verdict(figure: Figure) -> str:
    return {True: "met", False: "**missed**", None: ""}[figure.is_met]


def _format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows] if rows else []
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines
    )
