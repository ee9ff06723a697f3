"""The process that provisions a home, after a line on stdin signals that its servers are ready."""

import sys

from efface.local.one_shot import exit_on_error
from efface_registry.config.settings import load_settings
from efface_workers.provision import provision_installation

if __name__ == "__main__" and sys.stdin.readline():
    with exit_on_error():
        provision_installation(load_settings(sys.argv[1]), runs_keyring=True)
