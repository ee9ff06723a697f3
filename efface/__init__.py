"""Scoped memory in which forgetting is complete, permanent, physical and provable."""

from importlib import import_module
from typing import TYPE_CHECKING

from efface_registry.errors import BatchIncomplete as BatchIncomplete
from efface_registry.errors import CascadeIncomplete as CascadeIncomplete
from efface_registry.errors import CertificateAltered as CertificateAltered
from efface_registry.errors import EffaceError as EffaceError
from efface_registry.errors import InvalidInput as InvalidInput
from efface_registry.errors import KeyDestroyed as KeyDestroyed
from efface_registry.errors import KeyringUnavailable as KeyringUnavailable
from efface_registry.errors import MemoryExpired as MemoryExpired
from efface_registry.errors import MemoryForgotten as MemoryForgotten
from efface_registry.errors import MemoryNotFound as MemoryNotFound
from efface_registry.errors import SetupError as SetupError
from efface_registry.errors import Unavailable as Unavailable
from efface_registry.errors import WriteConflict as WriteConflict

if TYPE_CHECKING:
    from efface.certificates import verify as verify
    from efface.client import Client as Client
    from efface.client import connect as connect
    from efface.client.asynchronous import AsyncBatch as AsyncBatch
    from efface.client.asynchronous import AsyncClient as AsyncClient
    from efface.client.asynchronous import connect_async as connect_async
    from efface.client.audits import Audit as Audit
    from efface.client.batches import Batch as Batch
    from efface.client.batches import BatchPreview as BatchPreview
    from efface.client.memories import Refusal as Refusal
    from efface.client.memories import WriteResult as WriteResult
    from efface.mentions.results import Mention as Mention
    from efface.mentions.results import MentionCounts as MentionCounts
    from efface.mentions.results import Mentions as Mentions
    from efface.plans import PlanCheck as PlanCheck
    from efface.plans import PlanFinding as PlanFinding
    from efface.plans import check_plans as check_plans
    from efface.plans import draft_plan as draft_plan
    from efface.request_files import Ambiguous as Ambiguous
    from efface.request_files import Options as Options
    from efface.request_files import read_requests as read_requests
    from efface_registry.deadlines import Clock as Clock
    from efface_registry.models import BatchSummary as BatchSummary
    from efface_registry.models import Count as Count
    from efface_registry.models import Due as Due
    from efface_registry.models import Forgotten as Forgotten
    from efface_registry.models import Hit as Hit
    from efface_registry.models import Hold as Hold
    from efface_registry.models import Instance as Instance
    from efface_registry.models import Preview as Preview
    from efface_registry.models import Receipt as Receipt
    from efface_registry.models import Record as Record
    from efface_registry.models import RowOutcome as RowOutcome
    from efface_registry.models import RowResult as RowResult
    from efface_registry.models import TableRows as TableRows
    from efface_registry.models import Token as Token
    from efface_registry.status_models import Status as Status
    from efface_registry.store_models import ConnectedStore as ConnectedStore
    from efface_registry.store_models import ExternalCopy as ExternalCopy
    from efface_registry.store_models import Finding as Finding
    from efface_registry.store_models import ReapplyPreview as ReapplyPreview
    from efface_registry.store_models import ReapplyResult as ReapplyResult
    from efface_stores.people import People as People
    from efface_stores.people import PersonConnector as PersonConnector
    from efface_stores.people import TableCount as TableCount
    from efface_stores.people import TypedId as TypedId
    from efface_stores.protocol import Connector as Connector
    from efface_stores.protocol import Deferred as Deferred
    from efface_stores.protocol import Entry as Entry
    from efface_stores.protocol import ExportedEntry as ExportedEntry
    from efface_stores.protocol import Residue as Residue
    from efface_stores.protocol import Selection as Selection
    from efface_stores.protocol import Store as Store
    from efface_stores.protocol import StoreCorrupt as StoreCorrupt
    from efface_stores.protocol import StoreError as StoreError

# Loaded on first use, so that the command line starts without the database driver.
_LAZY_EXPORTS = {
    "Ambiguous": "efface.request_files",
    "AsyncBatch": "efface.client.asynchronous",
    "AsyncClient": "efface.client.asynchronous",
    "Audit": "efface.client.audits",
    "Batch": "efface.client.batches",
    "BatchPreview": "efface.client.batches",
    "BatchSummary": "efface_registry.models",
    "Client": "efface.client",
    "Clock": "efface_registry.deadlines",
    "ConnectedStore": "efface_registry.store_models",
    "Connector": "efface_stores.protocol",
    "Count": "efface_registry.models",
    "Deferred": "efface_stores.protocol",
    "Due": "efface_registry.models",
    "Entry": "efface_stores.protocol",
    "ExportedEntry": "efface_stores.protocol",
    "ExternalCopy": "efface_registry.store_models",
    "Finding": "efface_registry.store_models",
    "Forgotten": "efface_registry.models",
    "Hit": "efface_registry.models",
    "Hold": "efface_registry.models",
    "Instance": "efface_registry.models",
    "Mention": "efface.mentions.results",
    "MentionCounts": "efface.mentions.results",
    "Mentions": "efface.mentions.results",
    "Options": "efface.request_files",
    "People": "efface_stores.people",
    "PersonConnector": "efface_stores.people",
    "PlanCheck": "efface.plans",
    "PlanFinding": "efface.plans",
    "Preview": "efface_registry.models",
    "ReapplyPreview": "efface_registry.store_models",
    "ReapplyResult": "efface_registry.store_models",
    "Receipt": "efface_registry.models",
    "Record": "efface_registry.models",
    "Refusal": "efface.client.memories",
    "Residue": "efface_stores.protocol",
    "RowOutcome": "efface_registry.models",
    "RowResult": "efface_registry.models",
    "Selection": "efface_stores.protocol",
    "Status": "efface_registry.status_models",
    "Store": "efface_stores.protocol",
    "StoreCorrupt": "efface_stores.protocol",
    "StoreError": "efface_stores.protocol",
    "TableCount": "efface_stores.people",
    "TableRows": "efface_registry.models",
    "Token": "efface_registry.models",
    "TypedId": "efface_stores.people",
    "WriteResult": "efface.client.memories",
    "check_plans": "efface.plans",
    "connect": "efface.client",
    "connect_async": "efface.client.asynchronous",
    "draft_plan": "efface.plans",
    "read_requests": "efface.request_files",
    "verify": "efface.certificates",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'efface' has no attribute {name!r}")
    return getattr(import_module(_LAZY_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY_EXPORTS})
