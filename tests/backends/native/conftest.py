import pytest

from onert_train.backends.native import available_isas


@pytest.fixture(params=available_isas())
def isa(request, monkeypatch):
    monkeypatch.setenv("ONERT_TRAIN_ISA", request.param)
    return request.param
