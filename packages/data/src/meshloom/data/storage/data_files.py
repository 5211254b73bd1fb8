"""Tells by their names which of a folder's files hold data."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from meshloom.data.format.manifest import INDEX, SHARD_NAME
from meshloom.data.storage.suffixes import TAR_SIZES, TARS, format_of_name

_NOT_DATA = re.compile(
    r"(^|/)(\.|~\$|(readme|license)\.(md|markdown|txt|rst)$|(dataset_infos?|dataset_dict|state)\.json$)",
    re.IGNORECASE,
)


def is_visible(name: str) -> bool:
    """Return whether a file is neither hidden nor a README, a licence or the like."""
    return not _NOT_DATA.search(name)


def shard_indexes(names: Collection[str]) -> set[str]:
    """Return the names that the indexes of the shard folders among these files have."""
    paths = map(PurePosixPath, names)
    return {str(path.with_name(INDEX)) for path in paths if SHARD_NAME.fullmatch(path.name)}


def data_files(names: Collection[str]) -> list[str]:
    """Return, in order, those of a folder's files that the folder stands for as a source."""
    sizes = {str(PurePosixPath(name).with_name(TAR_SIZES)) for name in names if name.endswith(TARS)}
    # Spark and others keep unfinished work under names that start with an underscore.
    finished = (n for n in set(names) - shard_indexes(names) - sizes if "/_" not in f"/{n}")
    return sorted(name for name in finished if is_visible(name) and format_of_name(name))
