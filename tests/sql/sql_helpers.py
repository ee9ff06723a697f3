"""A shop schema that all three dialects accept, its plan, and helpers for calling a store."""

from efface_registry.identifiers import get_subject_spellings
from efface_stores.people import People, TypedId
from efface_stores.protocol import Selection, StoreError
from efface_stores.sql.store import SqlStore
from efface_workers.instances.store_config import to_canonical_subject

ANA, BO, CY = "ana@example.com", "bo@example.com", "cy@example.com"

SHOP_SCHEMA = """
CREATE TABLE product (id integer PRIMARY KEY, title varchar(40));
CREATE TABLE address (id integer PRIMARY KEY, street varchar(40) NOT NULL, phone varchar(20));
CREATE TABLE customer (id integer PRIMARY KEY, email varchar(80) NOT NULL UNIQUE,
    name varchar(40) NOT NULL, phone varchar(20), address_id integer,
    CONSTRAINT customer_address FOREIGN KEY (address_id) REFERENCES address (id));
CREATE TABLE cart (customer_id integer, number integer, PRIMARY KEY (customer_id, number),
    CONSTRAINT cart_customer FOREIGN KEY (customer_id) REFERENCES customer (id));
CREATE TABLE cart_line (customer_id integer, number integer, product_id integer,
    FOREIGN KEY (customer_id, number) REFERENCES cart (customer_id, number),
    FOREIGN KEY (product_id) REFERENCES product (id));
CREATE TABLE invoice (id integer PRIMARY KEY, customer_id integer, total integer,
    FOREIGN KEY (customer_id) REFERENCES customer (id));
CREATE TABLE newsletter (email varchar(80));
CREATE TABLE event (id integer PRIMARY KEY, payload json);
INSERT INTO product VALUES (1, 'teapot');
INSERT INTO address VALUES (1, '1 Elm Row', '555-1'), (2, '2 Oak Row', '555-2');
INSERT INTO customer VALUES (1, 'Ana@Example.com', 'Ana', '555-1', 1),
    (2, 'bo@example.com', 'Bo', '555-2', 2), (3, 'cy@example.com', 'Cy', '555-2', 2);
INSERT INTO cart VALUES (1, 1), (1, 2), (2, 1);
INSERT INTO cart_line VALUES (1, 1, 1), (1, 1, 1), (1, 2, 1), (2, 1, 1);
INSERT INTO invoice VALUES (1, 1, 10), (2, 1, 20), (3, 2, 30);
INSERT INTO newsletter VALUES ('Ana <ANA@example.com>'), ('ana@example.com'), ('bo@example.com');
INSERT INTO event VALUES (1, '{"user": {"id": 1}, "ip": "ip-1", "name": "Ana", "page": "a"}'),
    (2, '{"user": {"id": "2"}, "ip": "ip-2"}'), (3, '{}')
"""
SHOP_PLAN = """
[tables.customer]
match = { email = "email" }
emit = { id = "customer_id" }
action = "mask"
set = { name = "erased", email = "{random}@erased.invalid" }
set_null = ["phone"]
keep = ["id", "address_id"]

[tables.address]
join = { id = "customer.address_id" }
action = "mask"
set = { street = "erased" }
set_null = ["phone"]
keep = ["id"]

[tables.cart]
join = { customer_id = "customer.id" }
action = "delete"

[tables.cart_line]
join = { customer_id = "cart.customer_id", number = "cart.number" }
action = "delete"

[tables.invoice]
join = { customer_id = "customer.id" }
action = "retain"
reason = "TAX-LAW"

[tables.newsletter]
match = { email = "email" }
action = "delete"

[tables.event]
match = { "payload.user.id" = "customer_id" }
action = "mask"
set = { "payload.name" = "erased" }
set_null = ["payload.ip"]
keep = ["id"]

[tables.product]
action = "ignore"
"""


def create_store(database, directory, plan, schema="", **settings):
    """Run `schema`, which is a list or is split at semicolons, and return a store for `plan`."""
    statements = schema.split(";") if isinstance(schema, str) else schema
    if statements := [statement for statement in statements if statement.strip()]:
        database.run_sql(*statements)
    (directory / "plan.toml").write_text(plan)
    return SqlStore(database.url, directory / "plan.toml", **settings)


def create_selection(ids):
    return Selection(ids, to_canonical_subject, get_spellings=get_subject_spellings)


def create_people(*people, held=()):
    """Each person is an address, which is their key, or a tuple of a key and TypedIds."""
    ids = {
        person if isinstance(person, str) else person[0]: frozenset(
            [TypedId("email", person)] if isinstance(person, str) else person[1:]
        )
        for person in people
    }
    return People(ids, create_selection, lambda stored: set(stored).intersection(held))


def summarise(outcomes):
    """Return each person's error message, or their row counts by table and action."""
    return {
        key: str(outcome)
        if isinstance(outcome, StoreError)
        else {f"{count.table} {count.action}": count.rows for count in outcome}
        for key, outcome in outcomes.items()
    }


def erase(store, *people, held=()):
    return summarise(store.erase_people(create_people(*people, held=held)))


def dump_tables(database, store):
    return {
        name: sorted(database.run_sql(f'SELECT * FROM "{name}"'), key=repr)
        for name in store.read_catalog().tables
    }
