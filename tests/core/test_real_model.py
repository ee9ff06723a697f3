"""A conversation-shaped corpus through the default model, from loading to forgetting."""

import json
import random

SUBJECTS = [f"person{n}@example.com" for n in range(6)]
TOPICS = ["pottery", "marathon", "allergy", "mortgage", "violin", "camping", "adoption", "chess"]


def build_corpus():
    """Return rows (turns, derived notes and derived summaries) and the subjects of each address."""
    rng, rows, subjects_by_address = random.Random(7), [], {}
    for layer, count in (("session", 120), ("note", 40), ("summary", 10)):
        earlier_addresses = list(subjects_by_address)
        for n in range(count):
            address = (f"{layer}:{n % 4}", str(n))
            row = {
                "scope": address[0],
                "key": address[1],
                "value": f"{rng.choice(TOPICS)} {layer}{n}",
            }
            if layer == "session":
                row["subjects"] = [rng.choice(SUBJECTS)]
            else:
                row["sources"] = rng.sample(earlier_addresses, 2)
            subjects_by_address[address] = set(row.get("subjects", ())).union(
                *map(subjects_by_address.get, row.get("sources", ()))
            )
            rows.append(row)
    return rows, subjects_by_address


def test_a_forget_erases_exactly_one_subjects_records_and_the_rest_are_still_found(new_stack):
    stack = new_stack("").start()
    rows, subjects_by_address = build_corpus()
    assert stack.run_cli_json("load", "-", input="\n".join(map(json.dumps, rows)))["written"] == 170
    erased_addresses = {
        address for address, subjects in subjects_by_address.items() if SUBJECTS[0] in subjects
    }
    assert stack.run_cli_json("forget", "--subject", SUBJECTS[0])["records"] == len(
        erased_addresses
    )

    with stack.connect() as mem:
        for row in rows:
            for mode in ("keyword", "vector"):
                top_keys = [
                    hit.key for hit in mem.search(row["scope"], row["value"], mode=mode, limit=1)
                ]
                assert (top_keys == [row["key"]]) == (
                    (row["scope"], row["key"]) not in erased_addresses
                )
        mem.write("org:a", "pet", "My dog barks all night")
        mem.write("org:a", "tax", "The tax return is due in April")
        mem.sync()
        assert mem.search("org:a", "noisy puppy")[0].key == "pet"
