"""Processes that run one task and exit, and how they report a SetupError to their parent."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from efface.local.process import Process, get_python_environment
from efface_registry.errors import EffaceError, SetupError
from efface_stores.protocol import StoreError

_SETUP_ERROR_EXIT_CODE = 78  # EX_CONFIG
_MESSAGE_PREFIX = "SetupError: "


class OneShotProcess(Process):
    """It is ready once it has exited with code 0. Its program uses `exit_on_error`."""

    def _spawn_module(self, module: str, **options: Any) -> None:
        self.log.unlink(missing_ok=True)
        command = [sys.executable, "-m", module, str(self.home)]
        self._spawn(command, env=get_python_environment(), **options)

    def is_ready(self) -> bool:
        return self.get_exit_code() == 0

    def build_error(self, cause: str) -> SetupError:
        if self.get_exit_code() == _SETUP_ERROR_EXIT_CODE:
            _, prefix, message = self.log.read_text(errors="replace").partition(_MESSAGE_PREFIX)
            if prefix:
                return SetupError(message.strip())
        return super().build_error(cause)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Print an error of Efface's without a traceback, and exit."""
    try:
        yield
    except SetupError as error:
        print(f"{_MESSAGE_PREFIX}{error}", file=sys.stderr)
        sys.exit(_SETUP_ERROR_EXIT_CODE)
    except (EffaceError, StoreError) as error:
        sys.exit(str(error))
