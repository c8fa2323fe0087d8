"""Which handler gets a value."""

import dataclasses
import pkgutil
import weakref
from collections import OrderedDict

import ckptd
import pytest
from ckptd._handlers import kinds, registry
from trees import round_trip, store


def test_every_kind_is_listed_once():
    files = [f"{kinds.__name__}.{module.name}" for module in pkgutil.iter_modules(kinds.__path__)]
    assert sorted(type(handler).__module__ for handler in registry._handlers) == sorted(files)


def test_no_two_kinds_build_the_same_tag():
    tags = [tag for handler in registry._handlers for tag in handler.tags]
    assert len(tags) == len(set(tags))


def test_registering_a_type_takes_effect_after_it_was_saved_as_another_kind(run):
    @dataclasses.dataclass
    class Span:
        length: int

    store(run, [Span(3)])
    assert type(ckptd.load(run).state[0]) is not Span
    ckptd.register(Span, lambda span: span.length, Span)
    assert round_trip(run, [Span(4)]) == ([Span(4)], [Span(4)])


def test_a_refused_class_can_be_given_state_dict_methods_and_saved_again(run):
    class Counter:
        pass

    with pytest.raises(ckptd.Error, match="Give it state_dict"):
        store(run, Counter())
    Counter.state_dict, Counter.load_state_dict = lambda self: {"n": 1}, lambda self, state: None
    assert round_trip(run, Counter()) == ({"n": 1}, {"n": 1})


def test_proxies_of_one_type_are_each_stored_as_what_they_stand_for(run):
    class Items(list):
        pass

    mapping, items = OrderedDict(n=1), Items([2])
    store(run, [weakref.proxy(mapping), weakref.proxy(items)])
    assert ckptd.load(run).state == [{"n": 1}, [2]]
