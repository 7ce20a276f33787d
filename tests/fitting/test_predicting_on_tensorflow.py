"""`predict` on TensorFlow, against plain Keras."""

import keras
import pytest
from support.fitting import assert_close, classifier, on, rows_of, seeded

pytestmark = pytest.mark.tensorflow


@pytest.mark.parametrize("size", [6, 4])  # Three replicas divide only the first.
def test_batches_of_any_size_give_keras_s_outputs(replicas, size):
    x = rows_of(size * 3 + 1)[0]
    expected = classifier().predict(x, len(x), verbose=0)
    with on(replicas):
        assert_close(classifier().predict(x, size, verbose=0), expected)


def test_state_batch_statistics_and_outputs_of_any_length_are_those_of_keras():
    class Odd(keras.Model):
        def __init__(self):
            super().__init__()
            self.memory = keras.layers.SimpleRNN(2, stateful=True)

        def call(self, x):
            first = x[:, 0, 0]
            centred = x - keras.ops.mean(x, axis=0)
            return {"memory": self.memory(x), "centred": centred, "positive": first[first > 0]}

    def result():
        model, x = Odd(), rows_of(360)[0].reshape(-1, 2, 2)
        model(x[:3])
        seeded(model).memory.reset_state()
        return model.predict(x, 3, verbose=0)

    expected = result()
    with on(1):
        assert_close(result(), expected)
