"""Time and peak memory of a scan on TFRecords of JPEGs, and on a stream ten times as long.

Usage: python benchmarks/streams.py [--images N] [--plain]

With --plain, the same function runs in plain Keras. KERAS_BACKEND chooses the backend.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

SHAPE = (48, 48, 3)
RATES = [3e-4, 1e-3, 3e-3, 1e-2]


def records(path, images):
    import tensorflow as tf

    pictures = np.random.default_rng(0).integers(0, 255, (10, *SHAPE), dtype="uint8")
    examples = []
    for label, picture in enumerate(pictures):
        example = tf.train.Example()
        example.features.feature["jpeg"].bytes_list.value.append(tf.io.encode_jpeg(picture).numpy())
        example.features.feature["label"].int64_list.value.append(label)
        examples.append(example.SerializeToString())
    with tf.io.TFRecordWriter(path) as writer:
        for number in range(images):
            writer.write(examples[number % len(examples)])

    def decode(record):
        kinds = {"jpeg": tf.string, "label": tf.int64}
        features = {name: tf.io.FixedLenFeature([], kind) for name, kind in kinds.items()}
        example = tf.io.parse_single_example(record, features)
        image = tf.reshape(tf.io.decode_jpeg(example["jpeg"]), SHAPE)
        return tf.cast(image, tf.float32) / 255, example["label"]

    return tf.data.TFRecordDataset(path).map(decode, tf.data.AUTOTUNE).batch(32).prefetch(2)


def model(train, _, validation, __, params):
    import keras

    layers = keras.layers
    head = [layers.AveragePooling2D(4), layers.Flatten(), layers.Dense(10, "softmax")]
    net = keras.Sequential([keras.Input(SHAPE), *head])
    net.compile(keras.optimizers.Adam(params["rate"]), "sparse_categorical_crossentropy")
    return net.fit(train, validation_data=validation, epochs=2, verbose=0), net


def measure(images, is_plain):
    """The seconds of the scan, and the peak of the process in MB."""
    import tpu_magic

    with tempfile.TemporaryDirectory() as folder:
        train, validation = records(f"{folder}/train", images), records(f"{folder}/held", 320)
        started = time.perf_counter()
        if is_plain:
            for rate in RATES:
                model(train, None, validation, None, {"rate": rate})
        else:
            options = {"x_val": validation, "directory": folder, "disable_progress_bar": True}
            tpu_magic.scan(train, None, {"rate": RATES}, model, "streams", **options)
        seconds = time.perf_counter() - started
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=4000)
    parser.add_argument("--plain", action="store_true")
    arguments = parser.parse_args()
    for images in (arguments.images, 10 * arguments.images):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, peak = process.submit(measure, images, arguments.plain).result()
        decoded = images * np.prod(SHAPE) * 4 / 2**20
        print(f"{images} images ({decoded:.0f} MB decoded): {seconds:.1f} s, peak {peak:.0f} MB")


if __name__ == "__main__":
    main()
