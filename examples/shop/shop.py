"""A shop with a users table, a Redis cache and a FAISS file of tastes. It does not import Efface.

`python shop.py fill` makes its data, and `python shop.py show` prints what each store holds.
"""

import json
import os
import sys

import faiss
import numpy as np
import psycopg
import redis

CUSTOMERS = {1: "Ana", 2: "Ben", 12: "Chidi", 21: "Dana"}
TASTES = os.environ["SHOP_TASTES"]

cache = redis.Redis.from_url(os.environ["SHOP_REDIS_URL"], decode_responses=True)


def create_data(database: psycopg.Connection) -> None:
    database.execute("CREATE TABLE shop_users (id integer PRIMARY KEY, name text NOT NULL)")
    for id, name in CUSTOMERS.items():
        database.execute("INSERT INTO shop_users VALUES (%s, %s)", (id, name))
        cache.hset(f"shop:profile:{id}", "name", name)
        cache.rpush(f"shop:cart:{id}:web", "teapot")
    cache.set("shop:product:1", "teapot")

    tastes = faiss.index_factory(16, "IDMap2,Flat")
    vectors = np.random.default_rng(1).random((len(CUSTOMERS), 16), "float32")
    tastes.add_with_ids(vectors, np.array(list(CUSTOMERS)))
    faiss.write_index(tastes, TASTES)


def print_contents(database: psycopg.Connection) -> None:
    tastes = faiss.read_index(TASTES)
    contents = {
        "users": [id for (id,) in database.execute("SELECT id FROM shop_users ORDER BY id")],
        "cache": sorted(cache.scan_iter("shop:*")),
        "tastes": faiss.vector_to_array(tastes.id_map).tolist(),
    }
    print(json.dumps(contents))


if __name__ == "__main__":
    with psycopg.connect(os.environ["SHOP_DATABASE_URL"]) as connection:
        {"fill": create_data, "show": print_contents}[sys.argv[1]](connection)
