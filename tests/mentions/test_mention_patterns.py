"""Which text counts as a mention."""

import json

import pytest

import efface
from efface.mentions.matcher import Matcher
from efface.mentions.patterns import make_identifier_patterns, make_term_patterns
from efface_registry.identifiers import qualify_subject
from efface_registry.values import encode_value

ANA = "ana@example.com"
UUID = "0b6f7c1e-5d0a-4a57-9d0b-2f1c8f0e4b11"


def has_match(patterns, value):
    matcher = Matcher(("person", pattern) for pattern in patterns)
    values = ("İß ﬁrst", value, "last")  # Folding changes the first one's length.
    page = [("org:x", "k", "[]", encode_value(item)) for item in values]
    matches = list(matcher.find_matches(page, {}))
    assert matches in ([], [(1, "person")])
    return bool(matches)


@pytest.mark.parametrize(
    ("term", "matching", "other"),
    [
        ("Caroline", ["CAROLINE!", "Caroline's", "Caroline’s", "a\nCaroline"], ["Carolines"]),
        ("Ana", ['"Ana"', "ana_notes", {"Ana": 1}, "A\u00adna", "Ａｎａ"], ["banana", "Ana2"]),
        ("José", ["jose", "JOSE\u0301", json.dumps("José"), json.dumps("a\nJosé")], ["Josef"]),
        ("Strasse", ["Straße"], ["Straßen"]),
        ("Ana Silva", ["Ana\n  Silva", "ana\u00a0silva"], ["Ana Silvas", ["Ana", "Silva"]]),
        ("O'Brien", ["O’Brien"], ["Brien"]),
        ("Don", ["Don's"], ["don't"]),
        ("Nancy", ["C:\\nancy"], ["\nancy"]),
        ("田中", ["田中さんは"], ["田 中"]),
        ("Ana", ["Anaさん"], ["Anaïs"]),
        ("राम", ["राम ने"], ["रामू"]),
        ("1042", [1042, [7, 1042, 9], "#1042."], [10420, 3.1042, 1042.5]),
        (ANA, ["ANA@example.com"], ["jo.ana@example.com"]),
    ],
)
def test_a_term_matches_whole_words(term, matching, other):
    patterns = make_term_patterns([term])
    assert [value for value in matching + other if has_match(patterns, value)] == matching


@pytest.mark.parametrize(
    ("subject", "matching", "other"),
    [
        (
            ANA,
            [f"<{ANA.upper()}>", f"mailto:{ANA}.", f"'{ANA}'", f"{ANA}'s", "?to=ana%40example.com"],
            [f"jo{ANA}", f"jo.{ANA}", f"o'{ANA}", f"x+{ANA}", f"{ANA}.br", "aná@example.com"],
        ),
        ("ana@bücher.de", ["ana@xn--bcher-kva.de", "ana@bu\u0308cher.de"], ["ana@bucher.de"]),
        (UUID, [UUID.upper(), f"cart-{UUID.replace('-', '')}"], [f"a{UUID}"]),
        ("cust-10", ["see cust-10.", "cart:cust-10/1"], ["cust-100", "cust-10-2", "CUST-10"]),
        ("123456789", [123456789, "id 123456789"], [1234567890, 0.123456789]),
        ("1042", [], [1042]),
        (qualify_subject("customer_id", "cust-10"), ["see cust-10"], ["cust-100"]),
        (qualify_subject("customer_id", "1042"), [], [1042]),
        ("2027-01-31", [], ["2027-01-31"]),
        ("bo", [], ["bo"]),
    ],
)
def test_an_identifier_matches_only_itself(subject, matching, other):
    patterns = make_identifier_patterns(subject)
    assert [value for value in matching + other if has_match(patterns, value)] == matching


@pytest.mark.parametrize("terms", ["Ana", [""], ["a"], ["--"], [7], ["a\0b"], ["Ana"] * 101, None])
def test_invalid_terms_are_refused(terms):
    with pytest.raises(efface.InvalidInput, match="term"):
        make_term_patterns(terms)
