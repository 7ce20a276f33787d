"""The README's cells, in a kernel with no backend chosen, as a new user's has none."""

import pytest
from support.examples import cells_of_page
from support.kernel import Kernel

pytestmark = [pytest.mark.slow, pytest.mark.once]


def test_both_examples_end_with_a_good_model_and_no_warning():
    with Kernel(env={"KERAS_BACKEND": None}) as kernel:
        text = "".join(kernel.check(source).text for source in cells_of_page("README.md"))
        assert kernel.value("keras.backend.backend()") == "jax"
        assert kernel.value("[len(scan.data), len(search.folds)]") == [8, 9]
        kernel.check("models = scan.best_model(), keras.saving.load_model('digits.keras')")
        right = kernel.value("[float((m(x_test).argmax(1) == y_test).mean()) for m in models]")
    assert min(right) > 0.93
    assert "Warning:" not in text
