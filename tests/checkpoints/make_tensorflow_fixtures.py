"""Writes fixtures/tensorflow. It needs tensorflow-cpu, and the tensorflow-checkpoints extra."""

import os
import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow_tools import EXPECTED, SLICED, WHOLE, write_table

from parallel_device._checkpoints.tensorflow_index import read_table


def save(prefix, items):
    names, specs, arrays = zip(*items)
    dtypes = [tf.string if a.dtype == object else None for a in arrays]
    tensors = list(map(tf.constant, arrays, dtypes))
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=names, shape_and_slices=specs, tensors=tensors)


def index_of(spec):
    bounds = [axis.split(",") for axis in spec.split(":")]
    return tuple(slice(None) if b == ["-"] else slice(int(b[0]), sum(map(int, b))) for b in bounds)


def make_bundle():
    """Three data files, with the slices of each tensor spread over them."""
    items = [(name, "", array) for name, array in WHOLE.items()]
    for name, (whole, specs) in SLICED.items():
        shape = " ".join(map(str, whole.shape))
        items += [(name, f"{shape} {spec}", whole[index_of(spec)]) for spec in specs]
    parts = [f"parts/{i}" for i in range(3)]
    for i, prefix in enumerate(parts):
        save(prefix, items[i::3])
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix="bundle/model.ckpt")
    shutil.rmtree("parts", ignore_errors=True)


def make_snappy():
    """TensorFlow reads compressed blocks, but no longer writes them."""
    shutil.copytree("bundle", "snappy")
    index = Path("snappy/model.ckpt.index")
    index.write_bytes(write_table(read_table(index.read_bytes()), snappy=True))
    for name, array in EXPECTED.items():
        if name == "words":  # TensorFlow writes sliced strings, and cannot join them
            continue
        dtype = tf.string if array.dtype == object else tf.as_dtype(array.dtype)
        (read,) = tf.raw_ops.RestoreV2(
            prefix="snappy/model.ckpt", tensor_names=[name], shape_and_slices=[""], dtypes=[dtype]
        )
        assert repr(np.asarray(read.numpy()).tolist()) == repr(array.tolist()), name


def make_training_run():
    """Two steps of a manager, with an object graph and an iterator, which is not an array."""
    w = tf.Variable([[1.0, 2.0]])
    checkpoint = tf.train.Checkpoint(w=w, batches=iter(tf.data.Dataset.range(3)))
    manager = tf.train.CheckpointManager(checkpoint, "run", max_to_keep=2)
    for number in (9, 10):
        w.assign([[number, -number]])
        manager.save(number)


def make_saved_model():
    module = tf.Module()
    module.w = tf.Variable([4, 5])
    tf.saved_model.save(module, "saved_model")
    shutil.rmtree("saved_model/assets")


if __name__ == "__main__":
    folder = Path(__file__).parent / "fixtures" / "tensorflow"
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "bundle").mkdir(parents=True)
    os.chdir(folder)
    make_bundle()
    make_snappy()
    make_training_run()
    make_saved_model()
