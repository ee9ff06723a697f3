"""Options, output and exit codes that all commands share."""

import functools
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import efface

if TYPE_CHECKING:
    from efface_registry.config.settings import Settings

FAILED, BAD_INPUT, INCOMPLETE = 1, 2, 3

COMMANDS: defaultdict[str, list[click.Command]] = defaultdict(list)
"""The registered commands, keyed by help section."""


class Invocation:
    """The values of the shared options, which may precede or follow the command name."""

    def __init__(self) -> None:
        self.home: str | None = None
        self.tenant: str | None = None
        self.new_tenant = False
        self.json = False

    @property
    def settings(self) -> Settings:
        from efface_registry.config.settings import load_settings

        return load_settings(self.home)

    def connect(self) -> efface.Client:
        """Return a client whose actor is the operating-system user."""
        from efface_registry.actors import get_os_actor

        client = efface.connect(self.home, self.tenant, new_tenant=self.new_tenant)
        client.actor = get_os_actor()
        return click.get_current_context().with_resource(client)

    def show(self, document: object, text_output: Callable[[], object] | str) -> None:
        """Print `document` if --json is set. Otherwise print or call `text_output`."""
        if self.json:
            import msgspec

            click.echo(msgspec.json.format(msgspec.json.encode(document, enc_hook=str), indent=2))
        elif isinstance(text_output, str):
            click.echo(text_output)
        else:
            text_output()


def _store_option(context: click.Context, option: click.Parameter, value: object) -> None:
    if value is not None and value is not False:
        setattr(context.ensure_object(Invocation), str(option.name), value)


def add_shared_options[F: Callable[..., Any]](function: F) -> F:
    option = functools.partial(click.option, expose_value=False, callback=_store_option)
    for decorate in (
        option("--json", is_flag=True, help="Print one JSON document."),
        option("--new-tenant", is_flag=True, help="Accept a tenant that has no data yet."),
        option("--tenant", metavar="NAME", help="The tenant to act for."),
        option("--home", metavar="DIRECTORY", help="Default: EFFACE_HOME, or your data directory."),
    ):
        function = decorate(function)
    return function


def with_invocation(function: Callable[..., int | None]) -> Callable[..., None]:
    """Pass the Invocation as the first argument of `function`, and exit with its return value."""

    @add_shared_options
    @functools.wraps(function)
    def run_command(**arguments: object) -> None:
        invocation = click.get_current_context().ensure_object(Invocation)
        try:
            exit_code = function(invocation, **arguments)
        except click.ClickException, click.Abort, BrokenPipeError:
            raise
        except Exception as error:
            exit_code = _report_error(invocation, error)
        sys.exit(exit_code)

    return run_command


def command(
    section: str, name: str | None = None
) -> Callable[[Callable[..., int | None]], click.Command]:
    """Return a decorator that registers a function as command `name` in help section `section`."""

    def register(function: Callable[..., int | None]) -> click.Command:
        COMMANDS[section].append(click_command := click.command(name)(with_invocation(function)))
        return click_command

    return register


def _report_error(invocation: Invocation, error: Exception) -> int:
    """Print `error` and return its exit code."""
    from efface.cli import display
    from efface_workers.runtime.logs import describe_error

    message = describe_error(error)
    click.echo(f"efface: {message}", err=True)
    if not isinstance(error, efface.EffaceError | OSError):
        for frame in traceback.extract_tb(error.__traceback__):
            click.echo(f"  at {Path(frame.filename).name}:{frame.lineno} {frame.name}", err=True)
    if isinstance(error, efface.CascadeIncomplete):
        receipt = error.receipt
        invocation.show(receipt, lambda: display.print_receipt(receipt))
        return INCOMPLETE
    retryable = getattr(error, "retryable", False)
    document = {"error": type(error).__name__, "message": message, "retryable": retryable}
    invocation.show(document, lambda: None)
    if isinstance(error, efface.BatchIncomplete):
        return INCOMPLETE
    return BAD_INPUT if isinstance(error, efface.InvalidInput) else FAILED


def add_wait_options[F: Callable[..., Any]](
    default: str | None, timeout: float | None = 60.0
) -> Callable[[F], F]:
    stages = click.Choice(["fenced", "erased", "scrubbed"])
    wait_option = click.option(
        "--wait", type=stages, default=default, show_default=True, help="The status to wait for."
    )
    timeout_option = click.option(
        "--timeout",
        type=click.FloatRange(min=0),
        default=timeout,
        show_default=bool(timeout) or "60, and more for a large batch",
        metavar="SECONDS",
        help="How long to wait.",
    )
    return lambda function: wait_option(timeout_option(function))


id_type_option = click.option(
    "--id-type", metavar="TYPE", help="The type of the id, such as customer_id, if not the default."
)


def add_target_options[F: Callable[..., Any]](function: F) -> F:
    for decorate in (
        id_type_option,
        click.option("--whole-scope", metavar="SCOPE", multiple=True, help="Every key in a scope."),
        click.option("--key", metavar="KEY", multiple=True, help="One key, with --scope."),
        click.option("--scope", metavar="SCOPE", multiple=True, help="The scope of --key."),
        click.option("--subject", metavar="ID", multiple=True, help="A person."),
    ):
        function = decorate(function)
    return function


def parse_target(options: dict[str, Any]) -> dict[str, str]:
    """Convert the target options to arguments of `preview`, or raise InvalidInput.

    A repeated option is rejected: click would keep only the last value and skip a subject.
    """
    selectors = {name: values for name, values in options.items() if values and name != "id_type"}
    if sorted(selectors) not in (["subject"], ["key", "scope"], ["whole_scope"]) or any(
        len(values) > 1 for values in selectors.values()
    ):
        raise efface.InvalidInput(
            "Name one target: --subject ID, or --scope S --key K, or --whole-scope S"
        )
    target = {name.removeprefix("whole_"): value for name, (value,) in selectors.items()}
    if (id_type := options["id_type"]) is None:
        return target
    if "subject" not in target:
        raise efface.InvalidInput("--id-type needs --subject")
    return target | {"id_type": id_type}
