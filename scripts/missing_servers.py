"""Lists the servers that Efface cannot find, for `install-system-packages`."""

from efface.local.programs import find_postgres, find_redis
from efface_registry.errors import SetupError

FINDERS_BY_PACKAGES = {"postgresql postgresql@18": find_postgres, "redis-server redis": find_redis}

for packages, find_server in FINDERS_BY_PACKAGES.items():
    try:
        find_server()
    except SetupError:
        print(packages)
