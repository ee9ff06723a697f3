"""Entries for the tests of vector databases, and a way to kill a connector at a chosen step."""

import multiprocessing
import os
import pkgutil
import signal
from dataclasses import dataclass

import numpy as np

from efface import Selection
from efface_registry.identifiers import get_subject_spellings
from efface_stores.people import ANY_TYPE, People, TypedId
from efface_workers.instances.store_config import to_canonical_subject

ANA = "ana.zyxwv@example.com"
ANA_WORD = "qzjxkvbwq"
DIMENSION = 8


@dataclass
class Entries:
    """`count` entries, of which every tenth is Ana's, in either of two spellings."""

    count: int

    def __post_init__(self):
        numbers = range(self.count)
        self.is_ana = np.arange(self.count) % 10 == 3
        self.vectors = np.random.default_rng(7).random((self.count, DIMENSION), np.float32)
        self.ids = [f"{ANA_WORD if self.is_ana[n] else 'entry'}-{n}" for n in numbers]
        self.texts = [
            f"note {ANA_WORD if self.is_ana[n] else f'topic{n % 7}'} {n}" for n in numbers
        ]
        self.users = [
            (ANA, ANA.title())[n // 10 % 2] if self.is_ana[n] else f"user{n % 23}@example.com"
            for n in numbers
        ]
        self.ana_count = int(self.is_ana.sum())

    def find_traces(self, directory):
        """Return the kinds of Ana's data that the files in `directory` hold."""
        stored = b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())
        traces = {
            "id": ANA.encode() in stored.lower(),
            "text": ANA_WORD.encode() in stored,
            "vector": any(vector.tobytes() in stored for vector in self.vectors[self.is_ana]),
        }
        return {kind for kind, is_present in traces.items() if is_present}


def select_subjects(*ids, held=()):
    return Selection(
        frozenset(ids),
        to_canonical_subject,
        find_held=lambda values: set(values) & set(held),
        get_spellings=get_subject_spellings,
    )


def create_people(*ids):
    """Return one person for each of `ids`, where nobody is under a hold."""
    return People(
        {id: frozenset([TypedId(ANY_TYPE, id)]) for id in ids},
        lambda values: select_subjects(*values),
        may_have_holds=lambda: False,
    )


def list_residue(connector, again=False):
    return [residue for residue in connector.remove_bytes(again=again) if residue]


def erase_and_kill(connector, owner_name, function_name):
    """Erase Ana in a new process, which is killed when the named function first returns."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["vector_helpers"])
    process = context.Process(target=_erase, args=(connector, owner_name, function_name))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def _erase(connector, owner_name, function_name):
    owner = pkgutil.resolve_name(f"efface_stores.connectors.{owner_name}")
    function = getattr(owner, function_name)

    def call_and_kill(*arguments, **options):
        function(*arguments, **options)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, function_name, call_and_kill)
    connector.purge(select_subjects(ANA))
    list_residue(connector)
