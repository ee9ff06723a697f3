"""Efface's four interfaces, adapted to one set of methods."""

from benchmarks.interfaces.cli import Cli
from benchmarks.interfaces.http import Http
from benchmarks.interfaces.interface import Interface
from benchmarks.interfaces.mcp import Mcp
from benchmarks.interfaces.python import Python

__all__ = ["Cli", "Http", "Interface", "Mcp", "Python"]
