import math
import random
import unicodedata

import pytest

from efface_stores.keyword.analysis import Analyzer
from efface_stores.keyword.inverted_index import InvertedIndex, KeywordSearch, read_lexicon
from efface_stores.protocol import Entry, StoreError


def make_entry(generation, text, scope=1):
    return Entry(generation, scope, "", text)


def compute_reference_bm25(documents, query):
    mean_length = sum(map(len, documents.values())) / len(documents)
    scores = {}
    for word in sorted(set(query)):
        matching_generations = [
            generation for generation, terms in documents.items() if word in terms
        ]
        idf = math.log(
            1
            + (len(documents) - len(matching_generations) + 0.5) / (len(matching_generations) + 0.5)
        )
        for generation in matching_generations:
            count, length = documents[generation].count(word), len(documents[generation])
            weight = count * 2.2 / (count + 1.2 * (0.25 + 0.75 * length / mean_length))
            scores[generation] = scores.get(generation, 0) + idf * weight
    return sorted(scores.items(), key=lambda hit: (-hit[1], -hit[0]))


@pytest.mark.parametrize("scopes", [[1], [1, 3, 4]])
def test_results_are_exact_bm25_over_the_live_entries_of_the_scopes(tmp_path, scopes):
    rng = random.Random(3)
    vocabulary = [f"w{rank}" for rank in range(1, 200)]
    weights = [1 / rank for rank in range(1, 200)]
    documents = {
        generation: rng.choices(vocabulary, weights, k=rng.randrange(40))
        for generation in rng.sample(range(1, 5000), 400)
    }
    store, search = InvertedIndex(tmp_path), KeywordSearch(tmp_path)
    store.add([make_entry(9000, "w1 w2 w3", scope=2)])
    rows = [
        make_entry(generation, " ".join(terms), rng.choice(scopes))
        for generation, terms in documents.items()
    ]
    store.add(rows[:300])
    for start in range(300, 400, 3):
        store.add(rows[start : start + 3])

    def check_queries():
        queries = [rng.choices(vocabulary, weights, k=k) for k in (1, 2, 5, 30)]
        queries.append([f"w{rank}" for rank in range(3000)])
        for query, limit in zip(queries, [1, 10, 1000, 25, 10], strict=True):
            expected = [
                (g, pytest.approx(s)) for g, s in compute_reference_bm25(documents, query)[:limit]
            ]
            assert search.search(scopes, " ".join(query), limit) == expected

    check_queries()
    for generation in store.purge(dict.fromkeys(scopes, rng.sample(sorted(documents), 130))):
        del documents[generation]
    check_queries()
    list(store.scrub(scopes))
    check_queries()


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("我对花生过敏", "花生"),
        ("我的猫很可爱", "猫"),
        ("猫", "我的猫叫什么"),
        ("我用iPhone打电话", "iphone"),
        ("東京でラーメンを食べた", "ラーメン"),
        ("ｶﾞｲﾄﾞ", "ガイド"),
        ("서울에서 살아요", "서울"),
        ("ฉันแพ้ถั่วลิสง", "ถั่ว"),
        ("मुझे मूंगफली से एलर्जी है", "मूंगफली"),
        ("أنا أحب كِتَاب جديد", "كتاب"),
        ("שָׁלוֹם", "שלום"),
        ("Will said so", "will"),
        ("to be", "TO"),
        ("vitamin D", "d"),
        ("Straße", "STRASSE"),
        ("ΟΔΟΣ", "οδος"),
        ("İzmir'de", "izmir"),
        ("ＦＵＬＬ ﬁle", "file"),
        (unicodedata.normalize("NFD", "café"), "CAFÉ"),
        ("hy\u00adphen", "hyphen"),
        ("Acme™", "acme"),
        ("favourite_colour", "colour"),
        *[("café", "cafe"), ("cafe", "café"), ("Łódź", "lodz"), ("Αθήνα", "ΑΘΗΝΑ")],
        *[("Søren", "soren"), ("Nguyễn", "nguyen"), ("œuvre", "oeuvre"), ("ёлка", "елка")],
        *[("walnuts", "walnut"), ("allergy", "allergies"), ("Ana's", "ana"), ("l'école", "ecole")],
        *[("doesn't", "doesnt"), ("doesn\u2019t", "doesnt"), ("doesnt", "doesn't")],
        *[("e-mail", "email"), ("emails", "e-mail"), ("e\u2011mail", "mail"), ("XK-42", "xk42")],
        *[("U.S.A.", "usa"), ("USA", "U.S.A."), ("I'd", "i'd"), ("O'Brien", "o'brien's")],
        ("likes 🥜", "🥜"),
        ("x" * 100_000, "X" * 100_000),
    ],
    ids=lambda text: ascii(text[:8]),
)
def test_a_word_is_found_in_any_script_case_or_form(tmp_path, text, query):
    InvertedIndex(tmp_path).add([make_entry(1, text), make_entry(2, "other 别的 मूंग สวัสดี ことば")])
    hits = KeywordSearch(tmp_path).search(1, query, 9)
    assert hits[0][0] == 1
    assert len(hits) == 1 or "的" in query


@pytest.mark.parametrize(
    ("query", "matching_text", "other_text"),
    [("Ana's", "Ana", "Bo's"), ("l'hôpital", "un hôpital", "l'école"), ("don't", "dont", "isn't")],
)
def test_a_clitic_in_a_query_matches_nothing_by_itself(tmp_path, query, matching_text, other_text):
    InvertedIndex(tmp_path).add([make_entry(1, matching_text), make_entry(2, other_text)])
    assert [generation for generation, _ in KeywordSearch(tmp_path).search(1, query, 9)] == [1]


def test_ascii_is_tokenized_like_other_text():
    text = "".join(f"a{chr(code)}B " for code in range(128))
    # A soft hyphen is ignored, but it takes each token off the ASCII path.
    assert Analyzer().encode_text(text) == Analyzer().encode_text(text.replace("B", "B\u00ad"))


@pytest.mark.parametrize(("text", "query"), [("мой", "мои"), ("ガイド", "カイト"), ("कुल", "कल")])
def test_a_mark_that_makes_another_letter_is_kept(tmp_path, text, query):
    InvertedIndex(tmp_path).add([make_entry(1, text)])
    assert KeywordSearch(tmp_path).search(1, query, 9) == []


@pytest.mark.parametrize(
    ("query", "exact_text", "near_misses"),
    [
        ("XK-42", "(xk-42).", ["XK 42", "42 XK XK 42", "XK-421", "XK-42-B", "XK42"]),
        ("broken order XK-42", "XK-42's", ["broken order XK 42", "broken order XK-43"]),
        ("AB-CD", "AB-CD/EF", ["ab cd", "abcd", "CD-AB"]),
        ("2024/05/01", "2024/05/01", ["2024/01/05", "01 05 2024"]),
        (
            "pia.lund@northwind.example",
            "<mailto:Pia.Lund@northwind.example>",
            ["Pia Lund, Northwind example", "lund.pia@northwind.example", "pia.lund@x.example"],
        ),
    ],
)
def test_an_exact_code_or_address_ranks_first(tmp_path, query, exact_text, near_misses):
    texts = [f"{exact_text} {'in a long text ' * 50}", *near_misses, *["filler"] * 20]
    InvertedIndex(tmp_path).add([make_entry(index + 1, text) for index, text in enumerate(texts)])
    hits = KeywordSearch(tmp_path).search(1, query, 99)
    assert (hits[0][0], len(hits)) == (1, 1 + len(near_misses))


@pytest.mark.parametrize(
    ("language", "text", "query", "is_match"),
    [
        ("german", "Häuser", "Haus", True),
        ("french", "mangées", "manger", True),
        ("french", "mangées", "mangees", True),
        ("russian", "книгами", "книга", True),
        ("english", "Häuser", "Haus", False),
        ("none", "walnuts", "walnut", False),
        ("none", "Cafés", "cafes", True),
    ],
)
def test_a_query_is_stemmed_in_the_language_of_the_index(tmp_path, language, text, query, is_match):
    InvertedIndex(tmp_path, language).add([make_entry(1, text)])
    assert bool(KeywordSearch(tmp_path).search(1, query, 9)) == is_match


def test_another_language_empties_the_index_and_an_unknown_one_does_not(tmp_path):
    InvertedIndex(tmp_path).add([make_entry(1, "secret")])
    with pytest.raises(StoreError, match="language must be one of none, arabic"):
        InvertedIndex(tmp_path, "klingon")
    assert InvertedIndex(tmp_path).generations(1) == [1]
    store = InvertedIndex(tmp_path, "german")
    assert (store.scopes(), store.needs_reconciliation) == ([], True)
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.parametrize("query", ["*", "app*", "text:", "NOT pear", "[a TO z]", '"', "", "\ud800"])
def test_a_query_is_never_syntax(tmp_path, query):
    InvertedIndex(tmp_path).add([make_entry(1, "apple")])
    search = KeywordSearch(tmp_path).search
    assert search(1, query, 9) == []
    assert [generation for generation, _ in search(1, f"{query} AND apple", 9)] == [1]


def test_entries_with_no_words_are_held_like_any_other(tmp_path):
    store = InvertedIndex(tmp_path)
    store.add([make_entry(1, ""), make_entry(2, "?!"), make_entry(3, "word")])
    assert store.purge({1: [1, 3]}) == {1, 3}
    assert KeywordSearch(tmp_path).search(1, "word", 9) == []
    list(store.scrub([1]))
    assert (store.generations(1), list(read_lexicon(tmp_path))) == ([2], [])


def test_the_lexicon_shows_purged_words_until_they_are_scrubbed(tmp_path):
    store = InvertedIndex(tmp_path)
    store.add([make_entry(1, "secret both"), make_entry(2, "kept both")])
    store.purge({1: [1]})
    assert set(read_lexicon(tmp_path)) == {"secret", "kept", "both"}
    list(store.scrub([1]))
    assert set(read_lexicon(tmp_path)) == {"kept", "both"}


def test_a_long_run_of_combining_marks_is_truncated_before_it_is_normalised():
    (word,) = Analyzer().parse_query("ж" + "\u0301\u0316" * 250_000).terms
    assert len(word.decode()) <= 31
