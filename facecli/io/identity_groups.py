"""Tables that assign people to groups, such as age ranges or populations."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from facecli.core.identity import IdentitySpellings, get_identity_key, is_identity_name
from facecli.io.faces_csv import find_label_column
from facecli.io.media_lists import LIST_SUFFIXES
from facecli.io.tables import Table, read_header

FORMAT_DESCRIPTION = "a table of people with the columns label and group"

log = logging.getLogger(__name__)


def has_group_column(source: Path) -> bool:
    is_list = source.suffix.lower() in LIST_SUFFIXES and source.is_file()
    return is_list and bool(read_header(source, FORMAT_DESCRIPTION, ["path", "group"]))


def read_identity_groups(paths: Sequence[Path]) -> dict[str, str]:
    """Return the group for each identity key in the tables at `paths`. An identity with several groups gets none."""
    spellings = IdentitySpellings()
    groups_by_key = defaultdict(set)
    for path in paths:
        table = Table(path, FORMAT_DESCRIPTION, ["group"])
        label_column = find_label_column(table, required=True)
        for row in table:
            if row["group"] and is_identity_name(row[label_column]):
                groups_by_key[get_identity_key(row[label_column])].add(spellings.canonicalize(row["group"]))
    if paths and not groups_by_key:
        log.warning("%s: no row has both a label and a group, so the pairs have no groups", paths[0])
    if ambiguous_keys := [key for key, groups in groups_by_key.items() if len(groups) > 1]:
        log.warning(
            "%d people get no group, because each is listed in several: %r is in %s",
            len(ambiguous_keys),
            ambiguous_keys[0],
            " and ".join(sorted(groups_by_key[ambiguous_keys[0]])),
        )
    return {key: min(groups) for key, groups in groups_by_key.items() if len(groups) == 1}
