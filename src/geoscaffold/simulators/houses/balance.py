"""Drawing questions so that no answer is likelier than another."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from random import Random
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Item(NamedTuple):
    slots: Sequence[str]  # the words that complete its question
    answer: str
    options: Sequence[str] = ()
    view: int = 0  # the picture that it is about, where there are several


def shuffled(items: Iterable[T], random: Random) -> list[T]:
    result = list(items)
    random.shuffle(result)
    return result


def evenly(items: Iterable[Item], random: Random, least: int = 1) -> Iterator[Item]:
    """An item of each answer in turn, for as long as `least` different answers are left."""
    pools = defaultdict(list)
    for item in shuffled(items, random):
        pools[item.answer].append(item)
    while len(left := [pool for pool in pools.values() if pool]) >= least:
        for pool in shuffled(left, random):
            yield pool.pop()
