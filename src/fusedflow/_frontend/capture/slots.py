"""The attributes that an instance keeps outside its `__dict__`."""

import types
from collections import defaultdict
from typing import Any


def slots_of(cls: type) -> list[Any]:
    """The descriptors of a class's slots, and of a defaultdict's factory."""
    owners = [base for base in cls.__mro__ if "__slots__" in vars(base) or base is defaultdict]
    return [item for base in owners for item in vars(base).values() if type(item) is types.MemberDescriptorType]
