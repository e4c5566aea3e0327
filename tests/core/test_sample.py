import collections
import types

from jax_ops.testing import CHECKS
from tests import sample
from tests.conventions.table import TABLE

Item = collections.namedtuple("Item", "check op route")


class Variant(Item):
    nodeid = "test_convention[]"

    @property
    def callspec(self):
        entry = types.SimpleNamespace(name=self.op)
        return types.SimpleNamespace(params={"check": self.check, "entry": entry})


ITEMS = [Variant(check, entry.name, r) for check in CHECKS for entry in TABLE for r in range(3)]


def test_every_sample_has_each_check_and_each_op_under_each_convention():
    def pairs(items):
        return {(item.check.partition("/")[0], item.op) for item in items}

    for seed in map(str, range(5)):
        chosen = sample.choose(ITEMS, seed)
        assert pairs(chosen) == pairs(ITEMS)
        assert {item.check for item in chosen} == set(CHECKS)
        assert len(chosen) < len(ITEMS) / 10


def test_the_sample_follows_the_seed():
    assert sample.choose(ITEMS, "a") == sample.choose(ITEMS, "a") != sample.choose(ITEMS, "b")
