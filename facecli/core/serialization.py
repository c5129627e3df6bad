"""Dataclasses as file formats. Each stored field declares its key, so renaming a field changes no file or cache key.

The order of the fields is the order of the keys, on which model checksums and cache keys depend.
"""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import cache
from typing import Any


def stored_as(key: str) -> dict[str, str]:
    """Return the `metadata` of a dataclass field that is stored under `key`. Other fields are not serialized."""
    return {"stored_key": key}


@cache
def get_field_names_by_key(record_type: Any) -> Mapping[str, str]:
    """Return the attribute name for each stored key of the dataclass `record_type`."""
    return {field.metadata["stored_key"]: field.name for field in fields(record_type) if "stored_key" in field.metadata}


def serialize_record(record: Any) -> dict[str, Any]:
    """Return the stored fields of the dataclass instance `record`, by stored key. Values are not copied."""
    return {key: getattr(record, name) for key, name in get_field_names_by_key(record.__class__).items()}


def select_field_values(record_type: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `values` whose keys `record_type` stores, by attribute name."""
    return {name: values[key] for key, name in get_field_names_by_key(record_type).items() if key in values}


def deserialize_record[T](record_type: Callable[..., T], values: Mapping[str, Any], /, **other_fields: Any) -> T:
    """Build a `record_type` from `values`, by stored key, and `other_fields`. An unknown key raises ValueError."""
    if unknown_keys := set(values) - set(get_field_names_by_key(record_type)):
        raise ValueError(f"unknown key {min(unknown_keys)!r}")
    return record_type(**select_field_values(record_type, values), **other_fields)


def format_cache_key(record: Any) -> str:
    """Return `key=value, ...` for `record`. Results are stored with its digest, so a change invalidates caches."""
    return ", ".join(f"{key}={value!r}" for key, value in serialize_record(record).items())
