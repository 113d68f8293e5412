"""The one merge of replicated state."""

import itertools

from rotator.replication.replicated_map import Codec
from tests.rules.support import Replica

CODEC = Codec(lambda value: {"value": value}, lambda fields: fields["value"])


def new_map():
    replica = Replica()
    return replica, replica.new_map("test", CODEC, lambda *change: None)


def test_any_order_and_repetition_of_the_same_entries_gives_the_same_map():
    (author, written), entries = new_map(), []
    for change in ("a", 1), ("b", 2), ("a", None), ("b", 3), ("c", 4):
        written.remove(change[0]) if change[1] is None else written.put(*change, version=5, expires=2000)
        entries += author.journal.take().entries.values()
    for order in itertools.permutations(entries):
        reader, read = new_map()
        reader.receive([*order, *order[:2]])
        assert read.values == written.values == {"b": 3, "c": 4}


def test_a_removal_is_put_back_into_a_store_that_lost_it_until_the_value_would_have_expired():
    replica, written = new_map()
    written.put("a", 1, version=5, expires=2000)
    written.remove("a")
    assert [entry.fields for entry in replica.entries()] == [{"removed": True}]
    replica.time = 2000
    replica.sweep()
    assert not list(replica.entries())
