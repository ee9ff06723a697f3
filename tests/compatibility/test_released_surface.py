"""Every public name of the release still exists."""

import json
from pathlib import Path

from harness import wait_until
from public_surface import collect_surface

from efface.local.state import get_local_url

RELEASED_SURFACE = json.loads((Path(__file__).parent / "fixtures/surface.json").read_text())


def test_the_present_surface_includes_the_released_one(stack, mem):
    mem.write("org:acme", "note", "The tenant holds data")
    surface = collect_surface(stack.home, mem, wait_until(lambda: get_local_url(stack.home)))
    missing_names = {
        kind: sorted(set(names) - surface[kind]) for kind, names in RELEASED_SURFACE.items()
    }
    assert missing_names == {kind: [] for kind in surface}
