"""A grain data set counts by its source and its steps, and not by having been read."""

import keras
import pytest
from support.identities import cell, compared, identity_of
from support.scans import X, Y, linear_model, noticing

from tpu_magic.identity.fingerprint import digest_of

grain = pytest.importorskip("grain")

START = """
import grain, numpy as np
rows = grain.MapDataset.source(list(np.arange(8.0)))
class Source:
    def __init__(self, rows): self.rows = rows
    def __len__(self): return len(self.rows)
    def __getitem__(self, index): return self.rows[index]
class Scale(grain.transforms.Map):
    def __init__(self, factor): self.factor = factor
    def map(self, row): return row * self.factor
def model(*call): pass
"""
LOADER = """
sampler = grain.samplers.IndexSampler(8, grain.sharding.NoSharding(), True, 1, seed=0)
stream = grain.DataLoader(data_source=Source([@@] * 8), sampler=sampler, operations=[Scale(3)])
"""
FILE = """
from array_record.python.array_record_module import ArrayRecordWriter
writer = ArrayRecordWriter("@@.array_record"); writer.write(b"row"); writer.close()
stream = grain.MapDataset.source(grain.sources.ArrayRecordDataSource("@@.array_record"))
"""


@pytest.mark.parametrize(
    "source",
    [
        "stream = grain.MapDataset.source([(np.ones(2), @@)] * 4).batch(2)",
        "stream = grain.MapDataset.source(Source(np.full(4, @@))).batch(2)",
        "stream = rows.batch(@@)",
        "stream = rows.shuffle(seed=@@)[:4]",
        "stream = rows[@@:].repeat(2).to_iter_dataset().batch(2)",
        "stream = rows.map(Scale(@@))",
        "N = @@\nstream = rows.filter(lambda row: row > N).to_iter_dataset()",
        "stream = rows.seed(0).random_map(lambda row, rng: row + @@ * rng.random())",
        "stream = grain.MapDataset.mix([rows, rows[1:]], [1, @@])",
        "stream = rows\nother = rows.batch(@@)\ndef model(*call): return other",
        LOADER,
        FILE,
    ],
)
def test_an_edit_is_noticed_and_reading_is_not(source):
    one, two = (START + source.replace("@@", number) for number in "12")
    assert compared(one, one + "\nlist(stream)").changed == []
    assert compared(one, two).changed != []


def test_a_data_set_among_the_values_has_a_key_of_its_own():
    keys = [digest_of(cell(START)["rows"].batch(size)) for size in (1, 1, 2)]
    assert keys[0] == keys[1] != keys[2]


def test_its_files_are_known():
    (path,) = identity_of(cell(START + FILE.replace("@@", "1"))).files
    assert path.endswith("1.array_record")


def test_other_targets_get_their_own_scores(runtime):
    def model(x, y, x_val, y_val, params):
        keras.utils.set_random_seed(0)
        return linear_model().fit(x, validation_data=x_val, verbose=0), None

    def scan(targets, validation_targets):
        x, x_val = (
            grain.MapDataset.source(list(zip(X, each, strict=True))).batch(20)
            for each in (targets, validation_targets)
        )
        x_val = x if validation_targets is targets else x_val
        return noticing(model, {"a": [1]}, x, None, x_val=x_val, seed=0)

    (first, _), (again, _), (other, said) = scan(Y, Y), scan(Y, Y), scan(Y, 100 * Y)
    assert (again.path, again.details["reused"]) == (first.path, 1)
    assert "the data x_val changed" in said
    assert other.data["val_loss"][0] > 100 * first.data["val_loss"][0]
