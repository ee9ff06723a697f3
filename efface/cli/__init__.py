"""The command line. Its modules defer heavy imports until a command runs, for fast start-up."""

import click

from efface.cli import (
    agents,
    batches,
    connected,
    erasures,
    keyring,
    ledger,
    memories,
    operations,
    people,
    plans,
    proof,
    service,
    stores,
)
from efface.cli.command import COMMANDS, add_shared_options

_SECTIONS = ("Run", "Remember", "Forget", "Prove", "Deploy")
_MODULES = (
    *(operations, memories, erasures, batches, people, connected),
    *(proof, ledger, service, plans, stores, keyring, agents),
)
"""Importing a module registers its commands. Each help section lists them in this order."""


def _get_module_index(command: click.Command) -> int:
    return [module.__name__ for module in _MODULES].index(command.callback.__module__)


class _SectionedGroup(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for section in _SECTIONS:
            commands = sorted(COMMANDS[section], key=_get_module_index)
            with formatter.section(section):
                formatter.write_dl(
                    [(str(command.name), command.get_short_help_str(70)) for command in commands]
                )


@click.group(
    cls=_SectionedGroup,
    commands=[command for section in COMMANDS.values() for command in section],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit codes: 0 done, 1 failed, 2 bad usage or input, 3 accepted but not complete.",
)
@click.version_option(package_name="efface")
@add_shared_options
def main() -> None:
    """Scoped memory in which forgetting is complete, permanent, physical and provable."""
