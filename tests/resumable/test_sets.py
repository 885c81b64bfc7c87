"""A restored set goes on exactly as the original does."""

import random
import sys

import pytest

from hostler._core.resumable.state import sets


def change(value, generator):
    """Return what code could notice of a few random changes."""
    seen = []
    for _ in range(generator.randrange(8)):
        numbers = [generator.randrange(-5, 3000) for _ in range(generator.choice([1, 4, 200]))]
        match generator.randrange(5):
            case 0:
                value.update(numbers)
            case 1:
                value |= {(each, each / 2) for each in numbers}
            case 2:
                value -= set(generator.sample(list(value), len(value) // 2))
            case 3:
                seen += [value.pop() for _ in range(min(len(value), 3))]
            case 4:
                value.difference_update(numbers)
        seen.append((list(value), [each in value for each in numbers]))
    return seen


@pytest.mark.parametrize("seed", range(3))
def test_it_keeps_its_order_through_any_changes(seed):
    for number in range(100):
        original, restored = set(), {"stale"}
        change(original, random.Random(f"{seed} {number}"))
        sets.refill(restored, list(original), sets.layout_of(original))
        assert list(restored) == list(original)
        assert change(restored, random.Random(number)) == change(original, random.Random(number))


def test_it_holds_its_items_as_any_set_does():
    item, restored = (1, [2].pop()), set()
    layout, before = sets.layout_of({item}), sys.getrefcount(item)
    sets.refill(restored, [item], layout)
    assert sys.getrefcount(item) == before + 1
    del restored
    assert sys.getrefcount(item) == before


def test_items_whose_hashes_have_changed_are_still_found():
    sets.refill(restored := set(), ["a", "b"], sets.layout_of({1, 2}))
    assert "a" in restored and restored == {"a", "b"}
