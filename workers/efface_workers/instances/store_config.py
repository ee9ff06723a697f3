"""The stores that the settings declare, in `[stores.NAME]` tables."""

import dataclasses
import os
import pkgutil
import re
from collections import defaultdict
from collections.abc import Hashable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from efface_registry.config.settings import Settings
from efface_registry.db.pool import Database
from efface_registry.digests import Digests, get_scope_number
from efface_registry.errors import InvalidInput, SetupError
from efface_registry.extras import find_missing_extra, get_install_command
from efface_registry.id_types import ANY_TYPE, ID_TYPE_PATTERN, StoreTypes, is_valid_type
from efface_registry.identifiers import (
    get_canonical_subject,
    get_subject_spellings,
    is_plain_address,
    normalise_subject,
)
from efface_registry.repositories import external_copies, installation, tenants
from efface_registry.repositories.connectors import set_store_types, set_subject_id_type
from efface_stores.people import PersonConnector
from efface_stores.protocol import Connector, Selection, StoreError
from efface_workers.instances.store_names import BUILT_IN_ROLES

ENTRY_POINTS = "efface.stores"
AMBIGUOUS_INTEGER_STORES = (
    "[stores.{}] and [stores.{}] both have integer ids and no `id_type`, so one number could erase "
    "two people. Give each an `id_type`, the same if their ids are, and set `subject_id_type`"
)

_NAME_PATTERN = re.compile(r"[a-z][a-z0-9_]{0,39}")  # A hyphen marks an added instance.
_LOCAL_PROCESSES = {"service", "postgres", "redis", "supervisor", "provision"}
_RESERVED_NAMES = {"primary", "scheduler", "search", "jobs", *_LOCAL_PROCESSES, *BUILT_IN_ROLES}


class _CommonOptions(msgspec.Struct):
    type: str
    by: Literal["subject", "reference"] | None = None
    tenant: str = "default"
    new_tenant: bool = False
    normalised_ids: bool = False
    id_type: Annotated[str, msgspec.Meta(pattern=ID_TYPE_PATTERN)] | None = None
    external_retention_days: Annotated[float, msgspec.Meta(gt=0, le=36_500)] | None = None


@dataclass(frozen=True)
class StoreConfig:
    """One `[stores.NAME]` table. Its class and secrets are loaded only on demand."""

    name: str
    type: str
    by: Literal["subject", "reference"] | None
    """None for a store that Efface fills."""
    tenant: str
    normalised_ids: bool
    home: Path
    options: dict[str, Any] = field(repr=False)
    new_tenant: bool = False
    """Declares that `tenant` is not misspelt, although it has never held data."""
    id_type: str | None = None
    external_retention_days: float | None = None

    def get_types(self, connector: Connector) -> StoreTypes:
        """Return the id types of this store, whose connector is `connector`."""
        if isinstance(connector, PersonConnector):
            return StoreTypes(connector.matched_types, connector.emitted_types)
        return StoreTypes(frozenset({self.id_type or ANY_TYPE}))

    def get_plan_path(self) -> Path | None:
        """Return the plan file of a `sql` store. Raises SetupError if its variable is not set."""
        if self.type != "sql" or "plan" not in self.options:
            return None
        return (
            self.home / Path(str(self._resolve_option("plan", self.options["plan"]))).expanduser()
        )

    def create_selection(
        self, ids: frozenset[str], requests: dict[str, list[str]] | None = None
    ) -> Selection:
        requests = requests or {}
        if self.by == "reference":
            return Selection(ids, None, requests)
        normalise = None if self.normalised_ids else to_canonical_subject
        return Selection(ids, normalise, requests, get_spellings=get_subject_spellings)

    def create_store(self, directory: Path | None = None) -> Any:
        """Create the Connector, or the Store in `directory`. Raises SetupError for a bad option."""
        store_class = self.load_class()
        options = {name: self._resolve_option(name, value) for name, value in self.options.items()}
        option_names = get_option_names(store_class)
        if self.id_type and "id_type" in option_names:
            options["id_type"] = self.id_type
        elif self.id_type and (self.by != "subject" or issubclass(store_class, PersonConnector)):
            raise self._make_error('`id_type` is for a store with `by = "subject"` and no plan')
        if unknown := sorted(options.keys() - option_names):
            raise self._make_error(
                f"`{unknown[0]}` is not one of {', '.join(sorted(option_names))}"
            )
        try:
            return msgspec.convert(
                options | ({"folder": str(directory)} if directory else {}),
                store_class,
                strict=False,
                dec_hook=lambda _, path: self.home / Path(path).expanduser(),
            )
        except (msgspec.ValidationError, StoreError) as error:
            raise self._make_error(str(error)) from None
        except ImportError as error:  # Some settings need a library that others do not.
            raise self._make_load_error(error) from None

    def load_class(self) -> Any:
        """Import the dataclass that `type` names, or raise SetupError."""
        plugins = entry_points(group=ENTRY_POINTS)
        if self.type not in plugins.names and ":" not in self.type:
            raise self._make_error(
                f"`type` must be module:Class, or one of {sorted(plugins.names)}"
            )
        try:
            store_class = (
                pkgutil.resolve_name(self.type) if ":" in self.type else plugins[self.type].load()
            )
        except (ImportError, AttributeError, ValueError) as error:
            raise self._make_load_error(error) from None
        if not isinstance(store_class, type) or not dataclasses.is_dataclass(store_class):
            raise self._make_error("its type must be a dataclass, whose fields are its settings")
        if issubclass(store_class, Connector) != (self.by is not None):
            raise self._make_error(
                "`by` is only for connectors"
                if self.by
                else '`by` must be "subject" or "reference"'
            )
        return store_class

    def _resolve_option(self, setting: str, value: object) -> object:
        match value:
            case {"env": str(variable), **others} if not others:
                if not os.environ.get(variable):
                    raise self._make_error(
                        f"`{setting}` names the variable {variable}, which is not set"
                    )
                return os.environ[variable]
        return value

    def _make_load_error(self, error: Exception) -> SetupError:
        extra = find_missing_extra(error, self.type)
        remedy = f". Run {get_install_command(extra)}" if extra else ""
        return self._make_error(f"its type cannot be loaded: {error}{remedy}")

    def _make_error(self, reason: str) -> SetupError:
        return _make_error(self.name, reason)


def _make_error(name: str, reason: str) -> SetupError:
    return SetupError(f"[stores.{name}] is wrong: {reason}")


def get_option_names(store_class: Any) -> set[str]:
    return {option.name for option in dataclasses.fields(store_class)} - {"folder"}


def to_canonical_subject(stored: str) -> str | None:
    """Return the canonical subject id in `stored`, or None if it is not a valid id."""
    if is_plain_address(stored) and "xn--" not in (lowered := stored.lower()):
        return lowered
    try:
        return get_canonical_subject(normalise_subject(stored))
    except InvalidInput:
        return None


def get_reference_scope(store: str) -> str:
    return f"reference:{store}"


def load_store_configs(settings: Settings) -> dict[str, StoreConfig]:
    configs = {}
    for name, table in settings.stores.items():
        if not _NAME_PATTERN.fullmatch(name):
            raise _make_error(name, "a name is up to 40 lower-case letters, digits and _")
        if name in _RESERVED_NAMES:
            raise _make_error(name, "Efface has a process of that name. Name it for what it holds")
        try:
            common = msgspec.structs.asdict(msgspec.convert(table, _CommonOptions))
        except msgspec.ValidationError as error:
            raise _make_error(name, str(error)) from None
        if common["type"] == "sql":
            common["by"] = common["by"] or "subject"
        options = {key: value for key, value in table.items() if key not in common}
        configs[name] = StoreConfig(name=name, **common, home=settings.home, options=options)
    return configs


def load_store_config(settings: Settings, name: str) -> StoreConfig:
    if (store := load_store_configs(settings).get(name)) is None:
        raise SetupError(f"The settings of this process have no [stores.{name}]")
    return store


def register_configured_stores(settings: Settings, database: Database, secret: bytes) -> None:
    """Register the stores in `settings`, if all are valid. This never unregisters a store."""
    configs = load_store_configs(settings)
    roles = installation.get_instance_roles(database)
    connectors: dict[str, Connector] = {}
    for name, config in configs.items():
        role = "connected" if config.by else "index"
        if roles.get(name, role) != role:
            raise _make_error(
                name, "that name was retired, or is another store's. Rename or remove it"
            )
        if config.by:
            connectors[name] = config.create_store()
            types = config.get_types(connectors[name]).accepted - {ANY_TYPE}
            if not all(map(is_valid_type, types)):
                raise _make_error(name, "an id type is up to 40 lower-case letters, digits and _")
            is_unchecked = name not in roles and not config.new_tenant
            if is_unchecked and tenants.is_unknown(database, Digests(secret, config.tenant).tenant):
                raise _make_error(
                    name,
                    "its `tenant` has never held data, and another has, so no forget would reach "
                    "it. Correct `tenant`, or set `new_tenant = true`",
                )
        else:
            config.load_class()
    _reject_ambiguous_stores(configs, connectors)
    set_subject_id_type(database, settings.subject_id_type)
    groups = _find_groups(configs, connectors)
    for name, config in configs.items():
        if not config.by:
            installation.register_instance(database, name, "index")
            continue
        digests, scope = Digests(secret, config.tenant), None
        if config.by == "reference":
            scope = get_scope_number(
                digests.get_reference_address(get_reference_scope(name), "").scope
            )
        scrubs, method = connectors[name].scrubs, connectors[name].method
        installation.register_connected_store(
            database, name, digests.tenant, scope, scrubs=scrubs, method=method
        )
        set_store_types(database, name, config.get_types(connectors[name]), groups.get(name))
    for name, config in configs.items():
        external_copies.set_retention(database, name, config.external_retention_days)
    installation.flag_undeclared_stores(database, list(configs))


def _reject_ambiguous_stores(
    configs: dict[str, StoreConfig], connectors: dict[str, Connector]
) -> None:
    """Raise SetupError for two untyped integer stores. The workers check those that are down."""
    untyped = defaultdict[str, list[str]](list)
    for name, connector in connectors.items():
        if configs[name].by == "subject" and ANY_TYPE in configs[name].get_types(connector).matched:
            untyped[configs[name].tenant].append(name)
    for names in untyped.values():
        integer_stores = []
        for name in names if len(names) > 1 else ():
            with suppress(Exception), closing(connectors[name]) as connector:
                integer_stores += [name] * connector.has_integer_ids()
        if len(integer_stores) > 1:
            raise SetupError(AMBIGUOUS_INTEGER_STORES.format(*integer_stores))


def _find_groups(
    configs: dict[str, StoreConfig], connectors: dict[str, Connector]
) -> dict[str, str]:
    """Map each store that shares a database with another to the first name in its group."""
    groups = defaultdict[Hashable, list[str]](list)
    for name, connector in connectors.items():
        if isinstance(connector, PersonConnector) and configs[name].by == "subject":
            key = (configs[name].tenant, type(connector), connector.group_key)
            groups[name if connector.group_key is None else key].append(name)
    return {name: min(names) for names in groups.values() if len(names) > 1 for name in names}
