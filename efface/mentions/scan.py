"""One scan of a tenant for any number of people. Patterns exist only in this process's memory."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import batched

from efface.mentions.matcher import Matcher
from efface.mentions.patterns import (
    Pattern,
    make_identifier_patterns,
    make_term_patterns,
    unescape_json,
)
from efface.mentions.results import Mention, MentionCounts, MentionField
from efface_registry.db.pool import Database, ScanOutdated
from efface_registry.digests import Digest, Digests
from efface_registry.encryption import Contents
from efface_registry.errors import InvalidInput
from efface_registry.identifiers import split_subject
from efface_registry.repositories import mentions, records
from efface_registry.repositories.erasures import Target
from efface_registry.repositories.mentions import Candidate, UntaggedMention

MAX_MENTIONS = 100_000
"""For one person. It bounds a ledger entry, and the time for which a forget blocks writes."""
_MAX_RESCANS = 5
_EXCERPT_LENGTH = 160
_EXCERPT_PAGE_SIZE = 50


class MentionScan:
    """The mentions of the subjects in `names`, by digest. `terms` apply to each of them.

    The constructor runs the scan. It raises InvalidInput for a bad term, or above MAX_MENTIONS.
    """

    def __init__(
        self, database: Database, digests: Digests, names: Mapping[Digest, str], terms: object = ()
    ) -> None:
        term_patterns = make_term_patterns(terms)
        # An idempotent retry must read the current contents, and must record none of them.
        self._database, self._tenant = database.direct, digests.tenant
        self._subjects = list(names)
        self._patterns = [(subject, pattern) for subject in names for pattern in term_patterns]
        self._skipped_count = self._unknown_count = self._scanned_count = self._horizon = 0
        aliases = mentions.find_aliases(self._database, digests, self._subjects)
        for subject, name in (*names.items(), *aliases):
            patterns = make_identifier_patterns(split_subject(name)[1]) if name else []
            self._patterns += ((subject, pattern) for pattern in patterns)
            self._unknown_count += name is None
            self._skipped_count += name is not None and not patterns
        self._subjects_by_scope = {f"user:{name}": subject for subject, name in names.items()}
        self._matcher = Matcher(self._patterns)
        self._found: list[UntaggedMention] = []
        self._counts = Counter[Digest]()
        self.scan_new_generations()

    def scan_new_generations(self) -> None:
        """Add the mentions in the generations that were written since the previous call."""
        if not self._patterns:
            return
        horizon = mentions.get_horizon(self._database, self._tenant)
        for page in mentions.iter_pages(self._database, self._tenant, self._horizon, horizon):
            self._scanned_count += len(page.fields)
            matches = self._matcher.find_matches(page.fields, self._subjects_by_scope)
            candidates = [page.get_candidate(index, subject) for index, subject in matches]
            for mention in mentions.filter_untagged(self._database, candidates):
                self._found.append(mention)
                self._counts[mention.candidate.subject] += 1
                if self._counts[mention.candidate.subject] > MAX_MENTIONS:
                    raise InvalidInput(
                        f"More than {MAX_MENTIONS:,} records mention one person, so nothing was "
                        "done: use more specific terms"
                    )
        self._horizon = horizon

    def _list_candidates(self) -> list[Candidate]:
        return [mention.candidate for mention in self._found]

    def count_mentions(self) -> MentionCounts:
        return MentionCounts(
            *mentions.count_affected(self._database, self._subjects, self._list_candidates()),
            *(self._scanned_count, self._skipped_count, self._unknown_count),
        )

    def iter_mentions(self) -> Iterator[Mention]:
        """Yield each mention that is still live, oldest first."""
        held = {m.candidate.generation: m.is_held for m in self._found if m.is_live}
        patterns = [pattern for _, pattern in self._patterns]
        for page in batched(held, _EXCERPT_PAGE_SIZE, strict=False):
            live = records.list_live_contents(self._database, page, with_vectors=False)
            for contents in sorted(live, key=lambda contents: contents.generation):
                yield _describe_mention(contents, patterns, held[contents.generation])

    def forget_target[R](
        self, target: Target, actor: str | None, forget: Callable[[Target], R]
    ) -> R:
        """Call `forget` with `target`, which is this scan's only subject, and its mentions.

        If one of them is overwritten first, the new generation is scanned, and `forget` is called
        again. The last attempt does not check, so that a busy writer cannot prevent an erasure.
        """

        def forget_with_tags(*, checks_overwrites: bool) -> R:
            self.scan_new_generations()
            horizon = self._horizon if checks_overwrites else None
            tags = mentions.encode_tags(self._tenant, self._list_candidates(), horizon, actor)
            return forget(target._replace(mentions=tags))

        for _ in range(_MAX_RESCANS):
            try:
                return forget_with_tags(checks_overwrites=True)
            except ScanOutdated:
                continue
        return forget_with_tags(checks_overwrites=False)

    def stage_mentions(self, batch_id: str, actor: str | None) -> None:
        """Attach the mentions to the batch `batch_id`, which must not be staged yet."""
        self.scan_new_generations()
        by_subject = defaultdict[Digest, list[Candidate]](list)
        for candidate in self._list_candidates():
            by_subject[candidate.subject].append(candidate)
        mentions.stage_mentions(self._database, self._tenant, batch_id, by_subject, actor)


def _describe_mention(contents: Contents, patterns: Sequence[Pattern], is_held: bool) -> Mention:
    value = unescape_json(contents.value_json)
    texts: dict[MentionField, str] = {"scope": contents.scope, "key": contents.key, "value": value}
    matches = [
        (field, offset, pattern.is_identifier)
        for field, text in texts.items()
        for pattern in patterns
        if (offset := pattern.find_offset(text)) is not None
    ]
    first_offset = min((offset for field, offset, _ in matches if field == "value"), default=0)
    start = max(0, first_offset - _EXCERPT_LENGTH // 3)
    end = start + _EXCERPT_LENGTH
    return Mention(
        *(contents.scope, contents.key, contents.generation),
        list(dict.fromkeys(field for field, _, _ in matches)),
        any(is_identifier for _, _, is_identifier in matches),
        is_held,
        "…" * (start > 0) + " ".join(value[start:end].split()) + "…" * (end < len(value)),
    )
