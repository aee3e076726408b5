"""A snapshot of a model computes what the model did when the snapshot was taken."""

from collections import UserDict
from dataclasses import dataclass

import jax
import numpy as np
import pytest
import xarray as xr

from choice_dists.core.snapshot import snapshot_model


def double_value(x):
    return 2 * x


class LinkModel:
    def __init__(self, link):
        self.link = link

    def __call__(self):
        return self.link is double_value


class Alternative:
    def __init__(self, name):
        self.name = name


class DelegatingTable:
    def __init__(self, **columns):
        self.columns = columns

    def __getattr__(self, name):
        try:
            return self.columns[name]
        except KeyError:
            raise AttributeError(name) from None


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


class AliasedDict(dict):
    def __init__(self, **columns):
        super().__init__(columns)
        self.__dict__ = self


class ReadOnlyDict(dict):
    def __setitem__(self, key, value):
        raise TypeError("read-only")


@dataclass(slots=True, frozen=True)
class SlottedTable:
    price: np.ndarray


def make_dataset(price):
    return xr.Dataset({"price": ("row", price)})


def run_snapshot(model, *args):
    duplicate, args, kwargs = snapshot_model(model, args, {})
    return duplicate(*args, **kwargs)


def test_a_method_recognizes_a_function_by_identity():
    assert run_snapshot(LinkModel(double_value))
    assert run_snapshot(lambda link: LinkModel(link)(), double_value)


def test_objects_and_functions_remain_keys_and_set_members():
    bus, car = Alternative("bus"), Alternative("car")
    prices, available = {bus: 1, car: 2, (double_value, 0): 4}, {car}

    def model(alternatives, link):
        return [(prices[x], x in available) for x in alternatives], prices[link, 0]

    assert run_snapshot(model, [bus, car], double_value) == ([(1, False), (2, True)], 4)


@pytest.mark.parametrize(
    "container", [DelegatingTable, AttributeDict, AliasedDict, SlottedTable, make_dataset]
)
def test_containers_with_attribute_access_are_copied(container):
    price = np.ones(3)
    model, args, _ = snapshot_model(lambda data: data.price.sum(), (container(price=price),), {})
    price[:] = 0
    assert model(*args) == 3


@pytest.mark.parametrize("mapping", [ReadOnlyDict, UserDict])
def test_other_mappings_are_copied(mapping):
    price = np.ones(3)
    model, args, _ = snapshot_model(lambda data: data["x"].sum(), (mapping(x=price),), {})
    price[:] = 0
    assert model(*args) == 3


def test_an_open_file_is_shared(tmp_path):
    with (tmp_path / "log.txt").open("w") as log:
        assert run_snapshot(lambda: log) is log


PRICES = np.ones(3)


class PriceModel:
    def sum_prices(self):
        return PRICES.sum()


def test_the_globals_of_a_bound_method_are_copied(monkeypatch):
    model, _, _ = snapshot_model(PriceModel().sum_prices, (), {})
    monkeypatch.setitem(globals(), "PRICES", np.zeros(3))
    assert model() == 3


def test_the_data_of_a_vectorized_helper_are_copied():
    price = np.ones(3)
    compute_costs = jax.vmap(lambda quantity: quantity * price.sum())
    model, _, _ = snapshot_model(lambda: compute_costs(np.ones(1)), (), {})
    price[:] = 0
    assert model()[0] == 3
