"""Each training command's throughput, compared with Keras's `fit` of the same network and loss on the same batches,
held in memory."""

import time

import numpy as np
from harness import DATA, embed_and_load, run_facecli

from facecli.cli import main
from facecli.training import trainer

DURATION_SECONDS = 15
train_epoch = trainer._train_epoch


class MeasurementComplete(Exception):
    """Ends the training command. `args` are the samples per second of facecli and of `fit`."""


def measure_throughput(objective, batches, _count):
    """Replace the command's first epoch: train for `DURATION_SECONDS`, then raise `MeasurementComplete`."""
    import keras
    import tensorflow  # import only after facecli has set TensorFlow's environment variables

    objective.train_on_batch(next(batches))
    recorded_batches = []
    start = time.perf_counter()

    def iterate_until_timeout():
        for batch in batches:
            recorded_batches.append(batch)
            yield batch
            if time.perf_counter() - start > DURATION_SECONDS:
                return

    train_epoch(objective, iterate_until_timeout(), 1)
    seconds = time.perf_counter() - start
    batch_end_times = []
    dataset = tensorflow.data.Dataset.from_tensor_slices(
        {name: np.stack([batch[name] for batch in recorded_batches]) for name in recorded_batches[0]}
    )
    timing_callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: batch_end_times.append(time.perf_counter())
    )
    objective.fit(dataset, verbose=0, shuffle=False, callbacks=[timing_callback])
    batch_size = len(next(iter(recorded_batches[0].values())))
    raise MeasurementComplete(
        len(recorded_batches) * batch_size / seconds,
        (len(batch_end_times) - 1) * batch_size / (batch_end_times[-1] - batch_end_times[0]),
    )


trainer._train_epoch = measure_throughput
run_facecli("build-lmdb", DATA / "lfwnet/trainImageList.txt", "-o", "five.lmdb")
run_facecli("window-detect", DATA / "wider/WIDER_train/images", "--shard", "1/4", "-o", "boxes.csv")
run_facecli("prepare-windows", "boxes.csv", "-o", "windows.npz")
embed_and_load("lfw.h5", DATA / "lfw")
for command in (
    ["train-landmarks", "five.lmdb"],
    ["train-detector", "windows.npz"],
    ["train-detector", "boxes.csv"],
    ["train-embedder", str(DATA / "orl"), "--init", "faceid"],
    ["train-classifier", "lfw.h5"],
    ["train-verifier", str(DATA / "lfw/pairsDevTrain.txt"), "--embeddings", "lfw.h5"],
):
    try:
        main([*command, "-o", "rate.h5"], standalone_mode=False)
    except MeasurementComplete as result:
        facecli_rate, keras_rate = result.args
        title = " ".join(command[:2])
        print(
            f"{title}: {facecli_rate:.0f} against {keras_rate:.0f} samples/s, {facecli_rate / keras_rate:.0%}",
            flush=True,
        )
