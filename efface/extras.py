"""Checks for optional dependencies."""

from importlib import import_module

from efface_registry.errors import SetupError
from efface_registry.extras import get_install_command


class MissingExtra(SetupError, ImportError):
    """An optional library is not installed."""


def require_extra(extra: str, module: str) -> None:
    """Raise MissingExtra, naming `extra`, if `module` cannot be imported."""
    try:
        import_module(module)
    except ModuleNotFoundError:
        raise MissingExtra(f"This needs the {extra} extra: {get_install_command(extra)}") from None
