"""Pickles of format version 1 name `Shard` by this module."""

from sieveops._dcp.shard import Shard as Shard
