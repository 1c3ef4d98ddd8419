import pytest
import torch

from offab import pareto
from offab.pareto.settings import Training
from offab.sessions.shop import Shop

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def shop():
    return Shop(items=300, seed=5)


@pytest.fixture(scope="session")
def split(shop):
    return shop.sessions(16_000).split(0.25)


@pytest.fixture(scope="session")
def model(split, tmp_path_factory):
    return pareto.train(split[0], Training(), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def small_sessions():
    return Shop(items=50).sessions(300).split(0.2)[0]
