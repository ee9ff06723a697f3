"""Run clients against an installation under injected faults, then check their history."""

import argparse
import json
import random
import sys
from datetime import UTC, datetime
from pathlib import Path

from chaos.sandbox import enter_sandbox

LONG_RUN_FAULTS, LONG_RUN_FORGETS = 1000, 100_000


def parse_arguments():
    parser = argparse.ArgumentParser("python -m chaos", description=__doc__)
    add_option = parser.add_argument
    add_option("--seed", type=int, default=random.randrange(10**6))
    add_option("--faults", type=int, default=LONG_RUN_FAULTS, help="minimum number of faults")
    add_option("--forgets", type=int, default=LONG_RUN_FORGETS, help="minimum number of forgets")
    add_option("--minutes", type=float, default=40, help="timeout for reaching both minimums")
    add_option("--short", action="store_true", help="inject each fault once, at short intervals")
    add_option(
        "--output-directory",
        type=Path,
        default=Path("build/chaos"),
        help="directory for the history, the report and the logs",
    )
    add_option("--publish", action="store_true", help="write a long run's figures to the manual")
    add_option("--recheck", action="store_true", help="only check the saved history")
    return parser.parse_args()


def describe_environment(options):
    from benchmarks.helpers.machine import describe_machine

    machine = describe_machine()
    fault_option = "--short" if options.short else f"--faults {options.faults}"
    arguments = f"--seed {options.seed} {fault_option} --forgets {options.forgets}"
    versions = [f"{program} {machine[program]}" for program in ("Python", "Postgres", "Redis")]
    return {
        "Command": f'`make chaos ARGS="{arguments}"`, on {datetime.now(UTC):%Y-%m-%d}',
        "Hardware": machine["Hardware"],
        "Versions": ", ".join(versions),
    }


def main():
    options = parse_arguments()
    if not options.recheck:
        enter_sandbox()
    # Imported here so that their load time, about a second, is not spent twice.
    from chaos import report
    from chaos.history import load_history, save_history
    from chaos.run import FaultRun

    history_path, environment = options.output_directory / "history.jsonl", {}
    if not options.recheck:
        print(f"Seed {options.seed}", file=sys.stderr)
        save_history(FaultRun(options).record_history(), history_path)
        environment = describe_environment(options)
    summary = report.summarise_history(load_history(history_path))
    (options.output_directory / "report.json").write_text(json.dumps(summary, indent=2))
    print(table := report.format_table(summary, environment))
    for kind, evidence in summary["evidence"].items():
        print(f"\nThe first '{kind}':\n{evidence}")

    fault_count = sum(summary["faults"].values())
    is_long_run = fault_count >= LONG_RUN_FAULTS and summary["forgets"] >= LONG_RUN_FORGETS
    if options.publish and is_long_run and not options.recheck:
        report.publish_table(table)
        print(f"\nWrote the figures to {report.PAGE_PATH}")
    return bool(summary["violations"])


sys.exit(main())
