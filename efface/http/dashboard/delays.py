"""The grace periods that the dashboard offers."""

from starlette.datastructures import FormData

from efface.http.dashboard.forms import get_form_text
from efface_registry.errors import InvalidInput

DELAYS = {
    0: "Now",
    600: "In 10 minutes",
    3600: "In 1 hour",
    86_400: "In 1 day",
    604_800: "In 7 days",
}
"""Labels by seconds."""
DEFAULT_UPLOAD_DELAY = 600


def list_delays(max_seconds: float) -> dict[int, str]:
    """Return the items of `DELAYS` that end within `max_seconds`."""
    return {seconds: label for seconds, label in DELAYS.items() if seconds <= max_seconds}


def get_default_delay(max_seconds: float) -> int:
    return DEFAULT_UPLOAD_DELAY if max_seconds >= DEFAULT_UPLOAD_DELAY else 0


def parse_delay(form: FormData, default: int) -> int:
    """Return the form's `delay` in seconds, or `default` if it has none."""
    text = get_form_text(form, "delay") or str(default)
    if text not in map(str, DELAYS):
        raise InvalidInput("Choose when the erasure starts")
    return int(text)
