"""Pickles of format version 1 name `Batch` by this module."""

from sieveops._data.batch import Batch as Batch
