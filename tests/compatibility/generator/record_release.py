"""Writes the fixtures. `generate_fixtures.py` runs it with the released code on the import path."""

import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import msgspec
from harness import Stack, eventually
from home_contents import SETTINGS, HomeContents
from public_surface import collect_surface

import efface
from efface.local.process import stop_together
from efface.local.programs import find_postgres
from efface.local.servers import Postgres, Redis
from efface.local.state import local_url

FIXTURES = Path(__file__).parent.parent / "fixtures"
ARCHIVED_NAMES = ("database.sql", "efface.toml", "keys", "journal", "stores", "application")


def write_json(name, document):
    text = json.dumps(msgspec.to_builtins(document), indent=1)
    (FIXTURES / name).write_text(f"{text}\n")


def write_examples(pages):
    (FIXTURES / "examples").mkdir(exist_ok=True)
    for page in pages:
        examples = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
        if examples:
            (FIXTURES / "examples" / f"{page.stem}.txt").write_text("\n".join(examples))


def write_surface(stack, pages):
    """Write surface.json. Of the Python names, it keeps those whose every part is documented."""
    with stack.connect("shop") as client:
        surface = collect_surface(stack.home, client, eventually(lambda: local_url(stack.home)))
    documented_words = {word for page in pages for word in re.findall(r"\w+", page.read_text())}
    documented_words |= {"Client", "AsyncClient"}
    surface["python_names"] = {
        name
        for name in surface["python_names"]
        if documented_words.issuperset(re.findall(r"\w+", name))
    }
    write_json("surface.json", {kind: sorted(names) for kind, names in surface.items()})


def dump_database(database_url, path):
    """Write a dump of SQL statements alone, which any later Postgres loads without psql."""
    command = [find_postgres() / "pg_dump", "--no-owner", "--rows-per-insert=1000", database_url]
    dump = subprocess.run(command, capture_output=True, check=True).stdout
    path.write_bytes(re.sub(rb"(?m)^\\(un)?restrict .*\n", b"", dump))


def write_archive(home):
    def clear_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(FIXTURES / "home.tar.xz", "w:xz") as archive:
        for name in ARCHIVED_NAMES:
            archive.add(home / name, name, filter=clear_owner)


def main(checkout):
    if not Path(efface.__file__).is_relative_to(checkout):
        sys.exit(f"efface was imported from {efface.__file__}, not from {checkout}")
    pages = [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]
    write_examples(pages)

    stack = Stack(Path("home").resolve(), SETTINGS)
    contents = HomeContents(stack)
    contents.create_connected_stores()
    try:
        stack.up()
        contents.add_finished_work()
        write_surface(stack, pages)
    finally:
        stack.down()

    # With the servers alone, no worker takes up what is accepted from here on.
    postgres, redis = Postgres(stack.home), Redis(stack.home)
    try:
        postgres.start()
        redis.start()
        os.environ.update(EFFACE_DATABASE_URL=postgres.url, EFFACE_BROKER_URL=redis.url)
        contents.add_unfinished_work()
        dump_database(postgres.url, stack.home / "database.sql")
    finally:
        stop_together([postgres, redis])
    write_archive(stack.home)
    write_json("expectations.json", contents.expectations)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
