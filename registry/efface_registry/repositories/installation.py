"""The installation's registered store instances, and its embedding model and dimension."""

from efface_registry.db.pool import Connection, Database


def register_instance(database: Database, name: str, role: str) -> None:
    """Register the first instance of the store `name`, under the same name. It is idempotent."""
    database.call_function("register_instance", name, name, role, True)


def register_connected_store(
    database: Database, name: str, tenant: str, scope: int | None, *, scrubs: bool, method: str
) -> None:
    """`scope` is the scope of the store's references, or None if it is purged by subject."""
    database.call_function("connect_store", name, tenant, scope, scrubs, method)


def flag_undeclared_stores(database: Database, declared_names: list[str]) -> None:
    database.call_function("flag_undeclared_stores", declared_names)


def is_store_registered(database: Database, store: str) -> bool:
    return bool(database.fetch_rows("SELECT FROM efface.instances WHERE store = %s", store))


def get_instance_roles(database: Database) -> dict[str, str | None]:
    """Return the role of every instance by name, with None for a retired instance."""
    query = "SELECT name, CASE WHEN retired_at IS NULL THEN role END FROM efface.instances"
    return dict(database.fetch_rows(query))


def list_active_stores(database: Database) -> list[str]:
    """Return the names of all instances that are not retired, except the primary."""
    query = "SELECT name FROM efface.instances WHERE retired_at IS NULL AND role <> 'primary'"
    return [name for (name,) in database.fetch_rows(query)]


def is_instance_retired(database: Database, name: str) -> bool:
    query = "SELECT FROM efface.instances WHERE name = %s AND retired_at IS NOT NULL"
    return bool(database.fetch_rows(query, name))


def advertise_instance(
    database: Database, name: str, search_url: str | None
) -> tuple[str, str] | None:
    """Set an active instance's `search_url`. Returns its store and role, or None if unknown."""
    query = """
        UPDATE efface.instances SET search_url = %s
        WHERE name = %s AND role <> 'primary' AND retired_at IS NULL RETURNING store, role
    """
    return next(iter(database.fetch_rows(query, search_url, name)), None)


def try_lock_instance(connection: Connection, name: str) -> bool:
    """Take the instance's advisory lock for the lifetime of `connection`, if it is free."""
    [(is_locked,)] = connection.execute("SELECT efface.try_lock_instance(%s)", (name,))
    return bool(is_locked)


def record_instance_error(database: Database, name: str, error: str) -> None:
    query = "UPDATE efface.instances SET error = %s, error_at = now() WHERE name = %s"
    database.fetch_rows(query, error, name)


def has_generations(database: Database) -> bool:
    return bool(database.fetch_value("SELECT EXISTS (SELECT FROM efface.generations)"))


def set_dimension(database: Database, dimension: int, vector_store: str, *, force: bool) -> None:
    """If `dimension` differs or `force` is set, clear the model and rebuild `vector_store`."""
    database.fetch_rows(
        """
        WITH changed AS (
            UPDATE efface.installation SET dimension = %s, model = NULL
            WHERE %s OR dimension IS DISTINCT FROM %s RETURNING 1
        )
        UPDATE efface.instances SET rebuild = true FROM changed WHERE store = %s
        """,
        *(dimension, force, dimension, vector_store),
    )


def claim_model(database: Database, model: str, dimension: int) -> tuple[str | None, int]:
    """Store `model` if none is stored and `dimension` matches. Returns the stored pair."""
    query = "UPDATE efface.installation SET model = %s WHERE model IS NULL AND dimension = %s"
    database.fetch_rows(query, model, dimension)
    return get_model_and_dimension(database)


def get_model_and_dimension(database: Database) -> tuple[str | None, int]:
    """Return the embedding model, which is None until text is embedded, and the dimension."""
    [(model, dimension)] = database.fetch_rows("SELECT model, dimension FROM efface.installation")
    return model, dimension
