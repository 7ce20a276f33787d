"""Only for runs that the first release started, whose header has `rules` 1.

It knew a run by the keys of its code, which miss some edits. Such a run is still compared by them,
and learns the rest of today's identity when it is first resumed.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any

from tpu_magic.data.kinds import is_tf_dataset
from tpu_magic.identity import objects, parts
from tpu_magic.identity.fingerprint import KeyRules, key_attributes
from tpu_magic.identity.provenance import DICTS, has_users_state, is_users
from tpu_magic.identity.survey import Survey, Values, walks
from tpu_magic.identity.walker import KNOWN_BY_REPR
from tpu_magic.storage import Header

_THIRD_OF_ITS_NAME = re.compile(r" #(?!2$)\d+$")


def started(header: Header) -> bool:
    return header.rules == 1


def survey(code: Mapping[str, Any], current: Survey) -> Survey:
    """The parts that such a run has stored, and those of `current` as parts that it may learn."""
    found, keys = Survey(changed=current.changed), KeyRules()
    digests = {name: keys.walker.of(value) for name, value in code.items()}
    digests |= {f"`{name}`": digest for name, digest in keys.variables.items()}
    for name, digest in digests.items():
        found.add(name, digest, current.owners.get(name))
    for name, digest in current.digests.items():
        if name.startswith(parts.OPTIONAL):
            found.add(name, digest, current.owners[name])
        elif name not in current.changed:
            found.add(parts.INSIDE + name, digest, current.owners[name])
    return found


def overlooked(code: Mapping[str, Any], values: Values) -> list[str]:
    """The parts in which it could have missed an edit."""
    found = []
    for rules in walks(code, values).values():
        for value, part, _ in rules.walker.met.values():
            with suppress(Exception):  # Arbitrary objects: a property may raise anything.
                if isinstance(value, ModuleType):
                    found += [f"`{value.__name__}`"] if is_users(value) else []
                elif _holds_more_than_its_key(value):
                    found.append(part)
        slotted = (
            name for name, (owner, _) in rules.items.items() if hasattr(type(owner), "__slots__")
        )
        found += [name.partition("[")[0] for name in slotted]
        found += filter(_THIRD_OF_ITS_NAME.search, rules.variables)
    return found


def _holds_more_than_its_key(value: Any) -> bool:
    if objects.is_keras(value, "layers.Layer") or is_tf_dataset(value):
        return True
    if objects.beside_the_items(value):
        return True
    if isinstance(value, (*KNOWN_BY_REPR, *DICTS, type)):
        return False
    if has_users_state(value):
        return not objects.made_from(value).keys() <= key_attributes(value).keys()
    return isinstance(value, Mapping)
