"""Pickles of format version 1 name `PagedCache` by this module."""

from sieveops._data.cache import PagedCache as PagedCache
