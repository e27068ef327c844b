"""What a case needs beyond its id: a node of a user's graph, or the path of a model.

They travel to workers with their jobs, and those of failures are kept in the cache, to be repeated later.
"""

import pickle
from collections.abc import Iterable, Mapping
from typing import Any

from crosstie.conformance.errors import Unavailable
from crosstie.core import cache

_KIND = "checked-nodes-2"
_held: dict[str, Any] = {}
_pickled: dict[str, bytes] = {}


def put(digest: str, value: object) -> bool:
    """Whether another process can read it, which it cannot when it holds an op defined in the user's script."""
    _held[digest] = value
    try:
        data = pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    if b"__main__" in data:
        return False
    _pickled[digest] = data
    return True


def keep(digest: str) -> None:
    """Store it for later runs."""
    if digest in _pickled:
        cache.store(_KIND, digest, _pickled[digest])


def drop(digest: str) -> None:
    _held.pop(digest, None)
    _pickled.pop(digest, None)


def for_cases(cases: Iterable[str]) -> dict[str, bytes]:
    digests = (case.rpartition("digest=")[2] for case in cases)
    return {digest: _pickled[digest] for digest in digests if digest in _pickled}


def receive(pickled: Mapping[str, bytes]) -> None:
    _pickled.update(pickled)


def get(digest: str) -> Any:
    if digest in _held:
        return _held[digest]
    data = _pickled.get(digest) or cache.lookup(_KIND, digest)
    if data is None:
        raise Unavailable("what it tests is no longer in the cache")
    try:
        return pickle.loads(data)
    except (ImportError, AttributeError, TypeError) as error:
        raise Unavailable(f"what it tests cannot be loaded: {error}") from None
