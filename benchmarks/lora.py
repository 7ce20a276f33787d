"""Tune LoRA on a real text encoder from raw strings, against a loop in plain Keras.

    python benchmarks/lora.py [--trials N] [--rows N]

A later trial's time and size are those of a whole scan, less those of a scan of one trial. Each
runs in a fresh process with empty caches. Needs `pip install keras-hub huggingface_hub
safetensors`, and downloads all-MiniLM-L6-v2 (90 MB) from huggingface.co.
"""

import argparse
import itertools
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from fresh import in_fresh_process

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SUBJECTS = ["the film", "this book", "our hotel", "the concert", "that meal", "the service"]
VERDICTS = [["dull", "awful", "a waste of money", "a mess"], ["lovely", "superb", "a joy", "great"]]
FRAMES = ["{} was {}", "honestly, {} was {}", "we all agreed that {} was {}", "{} turned out {}"]
EPOCHS, BATCH_SIZE, TOKENS = 3, 16, 16


def write_preset(folder):
    """The encoder, under the names that KerasHub's loader for BERT asks for."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file, save_file

    for name in ("config.json", "tokenizer_config.json", "vocab.txt"):
        shutil.copy(hf_hub_download(ENCODER, name), folder)
    tensors = {
        f"bert.{name}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): array
        for name, array in load_file(hf_hub_download(ENCODER, "model.safetensors")).items()
    }
    save_file(tensors, Path(folder, "model.safetensors"))


def reviews(rows):
    """x_train, y_train, x_val and y_val: made-up sentences, and whether each is praise."""
    every = [
        (frame.format(subject, verdict), label)
        for frame, subject, label in itertools.product(FRAMES, SUBJECTS, (0, 1))
        for verdict in VERDICTS[label]
    ]
    order = np.resize(np.random.default_rng(0).permutation(len(every)), rows + rows // 4)
    texts, labels = zip(*(every[row] for row in order), strict=True)
    x, y = np.array(texts, object), np.array(labels)
    return x[:rows], y[:rows], x[rows:], y[rows:]


def fine_tune(x_train, y_train, x_val, y_val, params):
    import keras
    import keras_hub

    keras.utils.set_random_seed(0)  # So that plain Keras starts from the same weights.
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor.from_preset(
        params["preset"], sequence_length=TOKENS
    )
    backbone = keras_hub.models.BertBackbone.from_preset(params["preset"])
    backbone.enable_lora(rank=4)
    model = keras_hub.models.BertTextClassifier(backbone, 2, preprocessor=preprocessor)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(params["rate"]), loss, metrics=["accuracy"])
    options = {"batch_size": BATCH_SIZE, "epochs": EPOCHS, "verbose": 0}
    return model.fit(x_train, y_train, validation_data=(x_val, y_val), **options), model


def with_plain_keras(preset, rates, rows):
    """It saves no model, and so does less than a scan."""
    import keras

    seconds, losses = [], []
    for rate in rates:
        started = time.perf_counter()
        keras.backend.clear_session()
        history, _ = fine_tune(*reviews(rows), {"preset": preset, "rate": rate})
        seconds.append(time.perf_counter() - started)
        losses.append(history.history["val_loss"][-1])
    return {"seconds": seconds, "losses": losses}


def with_tpu_magic(preset, rates, rows):
    import tpu_magic

    x, y, x_val, y_val = reviews(rows)
    params = {"preset": [preset], "rate": rates}
    with tempfile.TemporaryDirectory() as folder:
        options = {"x_val": x_val, "y_val": y_val, "directory": folder}
        started = time.perf_counter()
        scan = tpu_magic.scan(x, y, params, fine_tune, "lora", disable_progress_bar=True, **options)
        seconds = time.perf_counter() - started
        stored = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    losses = scan.data.set_index("rate")["val_loss"][rates].tolist()
    return {"seconds": seconds, "losses": losses, "megabytes": stored / 1e6}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=6)
    parser.add_argument("--rows", type=int, default=128, help="to train on")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ.setdefault("KERAS_BACKEND", "jax")
    if options.child:
        import keras_hub  # noqa: F401  Imports are not timed.

        is_plain, *arguments = json.loads(options.child)
        print("\n" + json.dumps((with_plain_keras if is_plain else with_tpu_magic)(*arguments)))
        return
    if options.trials < 2 or options.rows < 4:
        parser.error("--trials must be at least 2, and --rows at least 4")
    rates = np.geomspace(2e-3, 2e-4, options.trials).tolist()
    with tempfile.TemporaryDirectory() as preset:
        write_preset(preset)
        plain = in_fresh_process(__file__, True, preset, [rates[0], rates[-1]], options.rows)
        one = in_fresh_process(__file__, False, preset, rates[:1], options.rows)
        every = in_fresh_process(__file__, False, preset, rates, options.rows)

    seconds, megabytes = ((every[n] - one[n]) / (len(rates) - 1) for n in ("seconds", "megabytes"))
    first, later = plain["seconds"]
    gap = np.abs(np.array(every["losses"])[[0, -1]] - plain["losses"]).max()
    print(
        f"{ENCODER}, {options.rows} rows of {TOKENS} tokens, {EPOCHS} epochs, {len(rates)} trials\n"
    )
    print("| | First trial | Later trial | MB stored, first | MB stored, later |")
    print("|---|--:|--:|--:|--:|")
    print(f"| Plain Keras | {first:.1f} s | {later:.1f} s | | |")
    times = f"{one['seconds']:.1f} s | {seconds:.1f} s"
    print(f"| tpu_magic | {times} | {one['megabytes']:.0f} | {megabytes:.1f} |\n")
    print(f"A later trial is {later / seconds:.1f} times as fast as in plain Keras.")
    print(f"The first and last trial's val_loss differ from plain Keras's by at most {gap:.1e}.")
    if not gap < 1e-4:
        raise SystemExit("That is more than rounding explains.")


if __name__ == "__main__":
    main()
