"""Every operation of our programs has a rule for a TPU. This needs neither a chip nor libtpu.

It says nothing of memory or speed: tests/tpu_compiler does, where the compiler can be installed.
"""

from functools import partial

import numpy as np
import pytest
from support.tpu_programs import (
    MODELS,
    TABLES,
    blank_table,
    classifier,
    exported_for_tpu,
    fit_programs,
    frozen_convolutions_and_lora,
    on_stand_ins,
    reader_of,
    rows_for,
)

from tpu_magic.fitting.on_jax.features import Features
from tpu_magic.fitting.on_jax.planning import prediction_for
from tpu_magic.fitting.on_jax.programs import Lanes

pytestmark = [
    pytest.mark.jax,
    pytest.mark.usefixtures("runtime"),
    pytest.mark.filterwarnings("ignore:Flash attention is turned off"),
]


@pytest.mark.parametrize("is_spread", [False, True], ids=["one chip", "several"])
@pytest.mark.parametrize("body", MODELS)
def test_training_validation_prediction_and_lanes_lower(body, is_spread, runtime):
    with on_stand_ins(runtime.replicas if is_spread else 1) as placement:
        model = classifier(body)
        training, validation = rows_for(model, 16 * 4 + 5), rows_for(model, 16 * 2)
        programs = fit_programs(model, placement, 16, training, validation)
        programs.append(prediction_for(model, placement, validation.take(slice(16))[:1], 2).program)
        lowerings = [partial(program.lower, placement) for program in programs]
        lowerings.append(partial(programs[0].lower, placement, Lanes(2)))
        texts = list(map(exported_for_tpu, lowerings))

    assert len(texts) == 4
    for text in texts:
        assert "stablehlo.dot_general" in text
        assert "tpu_custom_call" not in text  # Such as the attention kernel.


@pytest.mark.parametrize("is_spread", [False, True], ids=["one chip", "several"])
def test_a_frozen_front_and_lanes_on_shared_weights_lower(is_spread, runtime, monkeypatch):
    fronts = []

    def blank_features(self, x):
        fronts.append(self)
        return [np.zeros((len(x), *each.shape[1:]), each.dtype) for each in self.shapes]

    monkeypatch.setattr(Features, "of", blank_features)
    with on_stand_ins(runtime.replicas if is_spread else 1) as placement:
        model = classifier(frozen_convolutions_and_lora)
        (program,) = fit_programs(model, placement, 16, rows_for(model, 16 * 4))
        (front,) = fronts
        alone = partial(program.lower, placement)
        lanes = partial(program.lower, placement, Lanes(2))
        once = partial(front.plan.program.lower, placement)
        texts = list(map(exported_for_tpu, (once, alone, lanes)))

    assert ["stablehlo.convolution" in text for text in texts] == [True, False, False]
    (frozen,) = program.computation.shapes[1].frozen
    assert f"tensor<{'x'.join(map(str, frozen.shape))}xf32>" in texts[2]  # With no axis of lanes.


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("table", [((50, 10), "float32"), TABLES[0]], ids=str)
def test_lanes_with_tables_of_their_own_lower(table, lanes, runtime):
    with on_stand_ins(runtime.replicas) as placement:
        program = fit_programs(reader_of(*table), placement, 16, blank_table(*table))[0]
        text = exported_for_tpu(partial(program.lower, placement, Lanes(lanes, True)))
    stacked = (lanes * placement.count, *program.layout.columns[0].stored.shape)
    assert f"tensor<{'x'.join(map(str, stacked))}x" in text


@pytest.mark.parametrize("table", TABLES, ids=str)
def test_gathering_from_a_packed_table_lowers(table):
    with on_stand_ins(1) as placement:
        program = fit_programs(reader_of(*table), placement, 128, blank_table(*table))[0]
        text = exported_for_tpu(partial(program.lower, placement))
    packed = program.layout.columns[0].stored.shape
    assert packed != table[0]
    assert f"tensor<{'x'.join(map(str, packed))}x" in text


def test_an_operation_without_a_rule_for_a_tpu_is_found():
    import jax

    def lower():
        return jax.jit(jax.scipy.linalg.schur).lower(jax.ShapeDtypeStruct((2, 2), "float32"))

    lower()
    with pytest.raises(NotImplementedError, match="tpu"):
        exported_for_tpu(lower)
