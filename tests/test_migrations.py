"""Names that pickles hold, and that have moved. `test_released.py` opens real pickles."""

import pickle
import pkgutil
import sys

import pytest

import jdnn
from jdnn import migrations


def unpickled(module, name):
    return pickle.loads(f"c{module}\n{name}\n.".encode())


@pytest.mark.parametrize("place", migrations.MOVED.values())
def test_each_new_place_exists(place):
    assert pkgutil.resolve_name(place).__name__ == place.rpartition(":")[2]


@pytest.fixture
def moved(monkeypatch):
    table = {
        "jdnn.gone.inner": "jdnn.ops.matmul",
        "jdnn.gone.inner:Array": "jdnn.tensor:Tensor",
        "jdnn.layouts:Array": "jdnn.tensor:Tensor",
    }
    monkeypatch.setattr(migrations, "MOVED", table)
    migrations.install()
    yield
    del jdnn.layouts.__getattr__
    vars(jdnn).pop("gone", None)
    for name in ("jdnn.gone", "jdnn.gone.inner"):
        sys.modules.pop(name, None)


def test_modules_and_names_move_out_of_a_package_that_is_gone_or_a_module_that_stays(moved):
    assert unpickled("jdnn.gone.inner", "matmul") is jdnn.matmul
    assert unpickled("jdnn.gone.inner", "Array") is unpickled("jdnn.layouts", "Array") is jdnn.Tensor
    assert unpickled("jdnn.layouts", "Layout") is jdnn.Layout


def test_other_names_stay_unknown(moved):
    with pytest.raises(AttributeError):
        unpickled("jdnn.layouts", "Tensor")
    with pytest.raises(ModuleNotFoundError):
        unpickled("jdnn.gone.other", "Array")
