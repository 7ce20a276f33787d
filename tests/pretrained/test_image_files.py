"""The notebook on TFRecords, which needs TensorFlow beside JAX."""

from support.examples import cells_of
from support.kernel import Kernel


def test_the_notebook_and_running_it_again():
    with Kernel() as kernel:
        text = "".join(kernel.check(source).text for source in cells_of("image_files"))
        assert kernel.value("list(scan.data['status'])") == ["completed"] * 4
        assert kernel.value("accuracy") > 0.9
        assert "Warning:" not in text
        for source in cells_of("image_files"):
            kernel.check(source)
        assert kernel.value("scan.details['reused']") == 4
