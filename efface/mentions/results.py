"""The results of a mention scan."""

from dataclasses import dataclass, field
from typing import Literal

type MentionField = Literal["scope", "key", "value"]


@dataclass(frozen=True, slots=True)
class Mention:
    """A record that names a person, and is not about them. Its repr has no personal data."""

    scope: str = field(repr=False)
    key: str = field(repr=False)
    generation: int
    fields: list[MentionField]
    """The parts of the record that match."""
    has_identifier: bool
    """Whether one of the person's ids matches. Otherwise only a term does."""
    held: bool
    """Whether a hold would keep it after a forget."""
    excerpt: str = field(repr=False)
    """The value's JSON around its first match, or else its start."""


@dataclass(frozen=True, slots=True)
class MentionCounts:
    """What `include_mentions` would add to a forget."""

    records: int
    """Live records and replicas that name one of the people, and are about none of them."""
    derived: int
    """Further records that are derived from those."""
    shared: int
    """Of `records` and `derived`, those that are about someone else."""
    held: int
    """Of `records` and `derived`, those that a hold would keep."""
    scanned: int
    skipped_ids: int
    """Ids that were not searched for, since they are too short to identify anyone in text."""
    unknown_aliases: int
    """Linked ids that were not searched for, since Efface has only their digests."""

    @property
    def erasable(self) -> int:
        """The number of added records that no hold would keep."""
        return self.records + self.derived - self.held


@dataclass(frozen=True, slots=True)
class Mentions(MentionCounts):
    items: list[Mention]
    """The first `limit` of `records`, oldest first."""
