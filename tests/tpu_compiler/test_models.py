"""The programs of `fit` and `predict` compile for each TPU, and fit beside a full budget."""

import keras
import pytest
from support.libtpu import TPUS, collectives
from support.tpu_programs import (
    MODELS,
    classifier,
    convolution_with_batch_normalisation,
    dense_in_bfloat16,
    embedding_attention_and_recurrence,
    fit_programs,
    on_tpu,
    rows_for,
)

from tpu_magic.fitting.on_jax.compiler import compiler
from tpu_magic.fitting.on_jax.planning import prediction_for
from tpu_magic.fitting.on_jax.programs import bytes_of
from tpu_magic.fitting.on_jax.widths import Widths

pytestmark = pytest.mark.filterwarnings("ignore:Flash attention is turned off")


@pytest.mark.parametrize("tpu", TPUS)
@pytest.mark.parametrize("body", MODELS)
def test_training_validation_and_prediction_compile(body, tpu):
    with on_tpu(tpu) as placement:
        model = classifier(body)
        training, validation = rows_for(model, 16 * 4 + 5), rows_for(model, 16 * 2)
        programs = fit_programs(model, placement, 16, training, validation)
        compiled = [compiler().compiled(program, placement) for program in programs]
        predicting = prediction_for(model, placement, validation.take(slice(16))[:1], 2).program
        compiled.append(compiler().compiled(predicting, placement))

    assert [program.stride for program in programs] == [
        8,
        2,
    ]  # A short batch shares the full one's.
    assert ("all-reduce" in collectives(compiled[0])) == (placement.count > 1)
    for program in compiled:
        assert "tpu_custom_call" not in program.as_text()  # Such as the attention kernel.
        memory = program.memory_analysis()
        needed = memory.argument_size_in_bytes + memory.output_size_in_bytes
        assert 0 < needed + memory.temp_size_in_bytes < 16 << 20


@pytest.mark.parametrize(
    ("body", "tpu", "width"),
    [
        (dense_in_bfloat16, "v5e-1", 32),
        (dense_in_bfloat16, "v6e-1", 32),
        (dense_in_bfloat16, "v5e-8", 256),
        (convolution_with_batch_normalisation, "v5e-8", 8),
        (embedding_attention_and_recurrence, "v5e-8", 16),
    ],
)
def test_trials_together_fit_and_exchange_nothing(body, tpu, width):
    with on_tpu(tpu) as placement:
        model = classifier(body)
        rows = rows_for(model, 40_000)  # Enough to be packed.
        (program,) = fit_programs(model, placement, 16, rows)
        widths = Widths(program, placement, None)
        assert widths.most >= width
        compiled = widths.request(program, width).result()
    assert collectives(compiled) == []
    # No copy for each trial.
    assert compiled.memory_analysis().temp_size_in_bytes < bytes_of(rows.arrays)


def test_without_the_scope_keras_attention_does_not_compile_for_eight_chips(monkeypatch):
    """So the test above does meet the branch that the scope corrects."""
    monkeypatch.setattr("tpu_magic.backends.attention._without_kernel", lambda function: function)
    with on_tpu("v5e-8") as placement:
        keras.config.enable_flash_attention()
        model = classifier(embedding_attention_and_recurrence)
        with pytest.raises(NotImplementedError, match="cannot be automatically partitioned"):
            fit_programs(model, placement, 16, rows_for(model, 16))[0].lower(placement)
