"""Efface as the long-term memory of a LangGraph graph."""

from efface.extras import require_extra

require_extra("langgraph", "langgraph.store.base")

from efface.langgraph.namespaces import label, scope_of  # noqa: E402
from efface.langgraph.store import EffaceStore  # noqa: E402

__all__ = ["EffaceStore", "label", "scope_of"]
