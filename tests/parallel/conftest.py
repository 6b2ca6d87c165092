import json
from functools import cache

import pytest

import rank_cases


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def case(tiny, out):
    def build(kind, model, name, dropout=False, **settings):
        return {"kind": kind, "folder": tiny(model, dropout), "out": out / name, **settings}

    return build


@pytest.fixture(scope="module")
def alone(tiny):
    """A case's result in this process."""

    @cache
    def run(kind, model, settings):
        return rank_cases.run_case(kind, folder=tiny(model, False), out=None, **json.loads(settings))

    return lambda kind, model, settings: run(kind, model, json.dumps(settings))
