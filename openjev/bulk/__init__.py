"""Answering every row of a large file: in input order, across processes, and resuming after a kill."""

from .job import Job
from .shards import Shard

__all__ = ["Job", "Shard"]
