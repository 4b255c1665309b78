import numpy as np
import pytest

import onert_train as ot
from tests.support import classifier_data, small_classifier


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_the_batch_may_change_between_calls(backend):
    session, (x, _) = ot.Session(small_classifier(), backends=[backend]), classifier_data(13)
    singly = np.concatenate([session.run([x[i : i + 1]])[0] for i in range(13)])
    for count in (13, 2, 7):
        np.testing.assert_allclose(session.run({"image": x[:count]})[0], singly[:count], rtol=1e-5)


def test_outputs_that_are_inputs_constants_or_each_other_get_their_own_arrays():
    b = ot.Builder()
    x = b.input([1, 4])
    doubled = x * 2
    model = b.finish([x.reshape([1, 2, 2]), doubled, doubled.reshape([1, 4, 1]), b.constant(np.ones((1, 2)))])
    given = np.arange(8, dtype=np.float32).reshape(2, 4)
    outputs = ot.Session(model).run([given])
    wanted = [given.reshape(2, 2, 2), given * 2, given[..., None] * 2, np.ones((2, 2))]
    for got, each in zip(outputs, wanted, strict=True):
        np.testing.assert_array_equal(got, each)
        assert not np.shares_memory(got, given)


def test_what_native_lacks_falls_back_or_is_explained():
    b = ot.Builder()
    model = b.finish(b.input([1, 3], "uint16") + 1)
    x = np.arange(3, dtype=np.uint16)[None]
    np.testing.assert_array_equal(ot.Session(model).run([x])[0], x + 1)
    with pytest.raises(ot.Error, match=r"(?s)uint16\[1, 3\].*add 'reference'"):
        ot.Session(model, backends=["native"])
