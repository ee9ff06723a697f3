"""What a scrub leaves in the inverted index's files."""

import random
from zlib import crc32

import pytest

from efface_stores.keyword.analysis import Analyzer
from efface_stores.keyword.inverted_index import InvertedIndex, KeywordSearch, read_lexicon
from efface_stores.keyword.whoosh_terms import TermsReader, remove_terms, write_terms
from efface_stores.protocol import Entry

SECRET_TEXT = "Łódź allergies doesn't e-mail XK-42 pia.lund@northwind.example Αθήνα 花生过敏"
DERIVED_FORMS = [
    *("lodz", "allergi", "doesnt", "email", "e-mail", "xk42", "xk-42", "northwind", "exampl"),
    *("pia.lund@northwind.example", "αθηνα", "花生", "过敏"),
]


def write_and_scrub(directory, secret_text, other_count):
    """Return the files' bytes before and after `secret_text` is scrubbed."""
    store = InvertedIndex(directory)
    texts = [secret_text, *(f"walnuts other{index}" for index in range(other_count))]
    store.add([Entry(index + 1, 1, "", text) for index, text in enumerate(texts)])
    [data_path] = directory.glob("*.segments")
    before = data_path.read_bytes()
    store.purge({1: [1]})
    list(store.scrub([1]))
    return before, data_path.read_bytes() + (directory / "catalog").read_bytes()


@pytest.mark.parametrize("other_count", [2, 40], ids=["buffer", "dictionary"])
def test_every_derived_form_and_checksum_is_removed_and_shared_terms_remain(tmp_path, other_count):
    before, after = write_and_scrub(tmp_path, text := f"{SECRET_TEXT} walnut", other_count)
    needles = [form.encode() for form in DERIVED_FORMS]
    if other_count == 40:
        needles += [crc32(needle).to_bytes(4) for needle in needles]
        needles.append(before[-4:])  # The CRC of the whole body.
    needles.append(crc32(Analyzer().encode_text(text), 1).to_bytes(4, "little"))
    assert all(needle in before for needle in needles)
    assert [needle for needle in needles if needle in after] == []
    assert set(read_lexicon(tmp_path)) == {"walnut", *(f"other{n}" for n in range(other_count))}
    assert len(KeywordSearch(tmp_path).search(1, text, 100)) == other_count


class OrderedTerms(list):
    """Terms in a fixed order, in place of a set's random one."""


def remove_from_new_file(terms, removed_terms):
    data, term_ids = write_terms(OrderedTerms(terms))
    remove_terms(memoryview(file := bytearray(data)), [term_ids[term] for term in removed_terms])
    return bytes(file), term_ids


@pytest.mark.parametrize("term_count", [1, 2, 5, 30, 400])
def test_a_dictionary_is_the_same_whichever_terms_were_removed_from_it(term_count):
    rng = random.Random(term_count)
    for _ in range(30):
        terms = [rng.randbytes(4).hex().encode()[:7] for _ in range(term_count)]
        indexes = rng.sample(range(term_count), rng.randint(1, term_count))
        other_terms = list(terms)
        for index in indexes:
            other_terms[index] = rng.randbytes(4).hex().encode()[: rng.randint(6, 8)]
        file, term_ids = remove_from_new_file(terms, [terms[index] for index in indexes])
        other_file, _ = remove_from_new_file(other_terms, [other_terms[index] for index in indexes])
        assert file == other_file
        expected = {term: term_ids[term] for term in set(terms) - {terms[i] for i in indexes}}
        reader = TermsReader(file)
        assert set(reader) == expected.keys()
        assert all(reader.get(term) == expected.get(term) for term in terms)


def test_a_text_with_very_many_terms_is_scrubbed(tmp_path):
    before, after = write_and_scrub(tmp_path, " ".join(f"secret{n}" for n in range(2000)), 40)
    assert (before.count(b"secret"), after.count(b"secret")) == (2000, 0)
    assert len(KeywordSearch(tmp_path).search(1, "walnut", 100)) == 40
