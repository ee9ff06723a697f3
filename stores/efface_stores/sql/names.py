"""What the names of tables and columns suggest about their contents."""

import re

from efface_stores.sql.catalog import Column, Table


def _parse_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


STAFF_NOUNS = _parse_words("staff employee agent admin administrator doctor teacher driver")
PERSON_NOUNS = STAFF_NOUNS | _parse_words(
    "customer user person client member patient student guest player candidate"
)
DETAIL_NOUNS = _parse_words("address profile contact phone identity passport avatar credential")
"""Tables to which a person's row refers for that person's own data."""
CONTRIBUTION_NOUNS = _parse_words(
    "comment reply answer message post like vote reaction review rating bid member participant"
)
"""Tables whose rows one person adds under another person's row."""
AUTHOR_WORDS = _parse_words("created creator author owner owned seller uploaded posted written")
ROLE_WORDS = _parse_words(
    "by manager supervisor rep assignee assigned approver reviewer referrer inviter moderator"
)
"""Columns that name a person who acted on someone else's row."""
COUNTERPARTY_WORDS = _parse_words("recipient receiver to target seller payee gift cc bcc")
GENERIC_KEY_NAMES = _parse_words("id key pk number code uuid")

_PERSONAL_WORDS = _parse_words(
    "name firstname lastname surname username email mail phone mobile fax address street zip "
    "zipcode postal postcode birth birthday birthdate dob born age gender sex ssn passport salary "
    "income lat latitude lon lng longitude ip iban card password secret token nationality religion "
    "ethnicity marital diagnosis blood"
)
_CATEGORY_WORDS = _parse_words(
    "status type kind currency sku unit role tier plan category level priority method channel"
)
_EVENT_WORDS = _parse_words("at on count verified confirmed")
_IRREGULAR_PLURALS = {"people": "person", "status": "status", "series": "series"}


def split_words(name: str) -> list[str]:
    """Return the lower-case words of a snake_case or CamelCase `name`, without numbers."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return [word.lower() for word in words] or [name.lower()]


def get_singular_words(table: Table) -> list[str]:
    *words, noun = split_words(table.local_name)
    singular = re.sub(r"(?<=ss|ch|sh)es$|(?<=x)es$|(?<!s)s$", "", re.sub(r"ies$", "y", noun))
    return [*words, _IRREGULAR_PLURALS.get(noun, singular)]


def get_noun(table: Table) -> str:
    return get_singular_words(table)[-1]


def is_email(column: Column) -> bool:
    """Return whether `column` holds an e-mail address, and is not a property of one."""
    words = "".join(split_words(column.name))
    is_text = column.kind == "text" or not column.type
    return is_text and bool(re.search(r"^mail$|email(addr|address)?$|^email(to|from)$", words))


def is_personal(column: Column) -> bool:
    words = split_words(column.name)
    is_property = words[-1] in _EVENT_WORDS and "born" not in words
    return not is_property and not _PERSONAL_WORDS.isdisjoint(words)


def may_hold_people(table: Table) -> bool:
    """Return whether the names in `table` suggest personal data. Products also have a `name`."""
    return get_noun(table) in PERSON_NOUNS | DETAIL_NOUNS or any(
        is_email(column)
        or (is_personal(column) and _PERSONAL_WORDS & {*split_words(column.name)} != {"name"})
        or "".join(split_words(column.name)) in ("firstname", "lastname", "fullname", "username")
        for column in table.columns.values()
    )


def is_category(column: Column) -> bool:
    """Return whether `column` holds one of a few values that describe nobody."""
    words = split_words(column.name)
    return words[-1] in _CATEGORY_WORDS and not is_personal(column)


def get_id_type(table: Table, column: Column) -> str:
    """Return a valid id type for `column`, such as `customer_id` for `customers.id`."""
    if is_email(column):
        return "email"
    if column.kind == "uuid":
        return "uuid"
    words = split_words(column.name)
    if column.name.lower() in GENERIC_KEY_NAMES:
        words = get_singular_words(table) + words
    id_type = "_".join(words)[:40]
    return id_type if re.fullmatch(r"[a-z][a-z0-9_]*", id_type) else "person_id"


def is_mentioned(column_name: str, sql: str) -> bool:
    """Return whether `sql` names the column outside its string literals."""
    code = re.sub(r"'(?:[^']|'')*'", "", sql)
    spellings = {column_name, column_name.replace('"', '""'), column_name.replace("`", "``")}
    return any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", code, re.I) for name in spellings)
