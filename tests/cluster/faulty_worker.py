"""Runs an inverted_index instance whose store raises on chosen items: faulty_worker.py HOME NAME.

It cannot add a text with the word `unstorable`, nor purge from a scope whose number is a line of
HOME/faults, for as long as that file exists.
"""

import sys
from pathlib import Path

from efface_registry.config.settings import load_settings
from efface_stores.keyword.inverted_index import InvertedIndex
from efface_workers import main

home, name = sys.argv[1:]
fault_path = Path(home) / "faults"
original_add, original_purge = InvertedIndex.add, InvertedIndex.purge


def add_with_fault(store, entries):
    for entry in entries:
        if "unstorable" in entry.text and fault_path.exists():
            raise ValueError(entry.text)
    original_add(store, entries)


def purge_with_fault(store, targets):
    if fault_path.exists() and targets.keys() & set(map(int, fault_path.read_text().split())):
        raise OSError(5, "Input/output error")
    return original_purge(store, targets)


InvertedIndex.add, InvertedIndex.purge = add_with_fault, purge_with_fault
main.run_role(load_settings(home), name)
