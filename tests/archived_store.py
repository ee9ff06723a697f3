"""An empty connected store whose external copies are the files in a directory."""

from dataclasses import dataclass
from pathlib import Path

import efface
from efface_stores.protocol import PlanDrift


@dataclass
class ArchivedStore(efface.Connector):
    path: Path

    @property
    def scrubs(self):
        return True

    def check(self):
        if (self.path / "drift").exists():
            raise PlanDrift("the table notes is not in the plan")

    def count(self, selection):
        return 0

    def purge(self, selection):
        return {}

    def find_scrub_obstacles(self):
        return [
            efface.Residue(f"bytes remain in the {file.stem}", external=True)
            for file in sorted(self.path.glob("*.copy"))
        ]

    def remove_bytes(self, *, again):
        return self.find_scrub_obstacles()
