"""pdev.nn and div_no_nan, against SciPy, plain loops and finite differences."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal, special

import parallel_device as pdev
from helpers import assert_same, check, distinct, parts_of
from parallel_device import nn


def tanh_gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def standardized(x, axis=-1, epsilon=1e-5):
    if not x.size:
        return x
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + epsilon)


def unless_empty(judge, **options):
    return lambda x: judge(x, **options) if x.size else x


def cross_entropy(logits, labels):
    chosen = np.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return np.logaddexp.reduce(logits, -1) - chosen


def labels_for(x):
    return np.argmin(np.sin(9 * np.round(x, 1)), -1)


def sides(length, span, stride, padding):
    """The zeros before and after one axis."""
    if padding != "same":
        return padding
    total = max((-(-length // stride) - 1) * stride + span - length, 0)
    return total // 2, total - total // 2


def padded(x, spans, strides, padding, fill):
    each = [padding] * 2 if padding == "same" else padding
    widths = list(map(sides, x.shape[1:3], spans, strides, each))
    return np.pad(x, [(0, 0), *widths, (0, 0)], constant_values=fill)


def convolved(x, filters, strides=(1, 1), padding=((0, 0), (0, 0)), dilations=(1, 1)):
    spans = [(n - 1) * d + 1 for n, d in zip(filters.shape, dilations)]
    wide = np.zeros((*spans, *filters.shape[2:]))
    wide[:: dilations[0], :: dilations[1]] = filters
    x = padded(np.concatenate([x, np.zeros((1, *x.shape[1:]))]), spans, strides, padding, 0)
    planes = [signal.correlate(x, one[None], "valid") for one in np.moveaxis(wide, 3, 0)]
    return np.concatenate(planes, 3)[:-1, :: strides[0], :: strides[1]]


def pooled(reduce, x, window, strides, padding):
    x = padded(x, window, strides, padding, np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(x, window, (1, 2))
    return reduce(windows[:, :: strides[0], :: strides[1]], (4, 5))


FILTERS, VECTOR = distinct((3, 2, 3, 2)), distinct((3,))
# Each op, and its judge, as functions of images of shape (n, 5, 4, 3).
CASES = {
    "relu": (nn.relu, lambda x: np.where(x > 0, x, 0)),
    "sigmoid": (nn.sigmoid, special.expit),
    "gelu": (nn.gelu, lambda x: x * special.ndtr(x)),
    "tanh gelu": (lambda x: nn.gelu(x, approximate=True), tanh_gelu),
    "softmax": (nn.softmax, unless_empty(special.softmax, axis=-1)),
    "softmax of rows": (lambda x: nn.softmax(x, 0), unless_empty(special.softmax, axis=0)),
    "log_softmax": (
        lambda x: nn.log_softmax(x, [0, 2]),
        unless_empty(special.log_softmax, axis=(0, 2)),
    ),
    "logsumexp": (lambda x: nn.logsumexp(x, (1, -1)), lambda x: np.log(np.exp(x).sum((1, -1)))),
    "logsumexp, kept": (
        lambda x: nn.logsumexp(x, 2, keepdims=True),
        lambda x: np.logaddexp.reduce(x, 2, keepdims=True),
    ),
    "cross entropy": (
        lambda x: nn.sparse_softmax_cross_entropy(x, np.zeros_like(x[..., 0], int) + [2, 0, 1, 2]),  # noqa: RUF005
        lambda x: cross_entropy(x, np.broadcast_to([2, 0, 1, 2], x.shape[:-1])),
    ),
    "bias_add": (lambda x: nn.bias_add(x, VECTOR.astype(x.dtype)), lambda x: x + VECTOR),
    "layer_norm": (nn.layer_norm, standardized),
    "layer_norm of rows": (
        lambda x: nn.layer_norm(x, 2, 0.5, axis=(0, 1), epsilon=0.1),
        lambda x: 2 * standardized(x, (0, 1), 0.1) + 0.5,
    ),
    "div_no_nan": (
        lambda x: pdev.div_no_nan(x, nn.relu(x[:, ::-1])),
        lambda x: np.where(x[:, ::-1] > 0, x / x[:, ::-1], 0),
    ),
    "conv2d": (
        lambda x: nn.conv2d(x, FILTERS.astype(x.dtype), 2, "same"),
        lambda x: convolved(x, FILTERS, (2, 2), "same"),
    ),
    "max_pool": (
        lambda x: nn.max_pool(x, 2),
        lambda x: pooled(np.nanmax, x, (2, 2), (2, 2), ((0, 0), (0, 0))),
    ),
    "avg_pool": (
        lambda x: nn.avg_pool(x, 3, 2, "same"),
        lambda x: pooled(np.nanmean, x, (3, 3), (2, 2), "same"),
    ),
}
SHARDS = [(2, 5, 4, 3), (0, 5, 4, 3), (1, 5, 4, 3)]


def slope_of(fn):
    """A function of `fn`'s gradient, in which the upstream gradient varies too."""

    def slope(*args):
        with pdev.GradientTape() as tape:
            tape.watch(args)
            loss = pdev.global_sum(np.sin(fn(*args)))
        return tape.gradient(loss, args)

    return slope


def check_two_orders(fn, *args):
    pdev.check_gradients(fn, *args)
    pdev.check_gradients(slope_of(fn), *args)


@pytest.mark.parametrize("name", CASES)
def test_values_on_ragged_and_empty_shards_on_the_host_and_inside_run(devices, name):
    device, (op, judge) = devices(3), CASES[name]
    for dtype in ("float64", "float32", "float16"):
        parts = parts_of(SHARDS, dtype)
        expected = [judge(part.astype(float)).astype(dtype) for part in parts]
        x = device.pack(parts)
        check(device, op(x), expected)
        check("host", op(np.asfortranarray(parts[0])), expected[0])
        with pdev.GradientTape() as tape:
            tape.watch(x)
            y = op(x)
        gradient = tape.gradient(y, x)
        assert [(g.shape, g.dtype) for g in device.unpack(gradient)] == [(s, dtype) for s in SHARDS]
    plain, is_array = device.run(lambda x: (op(x), type(op(x)) is np.ndarray), x)
    check(device, plain, expected)
    assert bool(is_array)


@pytest.mark.parametrize("name", CASES)
def test_gradients_to_second_order(devices, name):
    check_two_orders(CASES[name][0], devices(3).pack(parts_of(SHARDS)))


def test_gradients_of_parameters_are_summed_over_uneven_shards(devices):
    device = devices(3)
    x = device.pack(parts_of(SHARDS))

    def network(x, filters, bias, scale, offset):
        return nn.layer_norm(nn.bias_add(nn.conv2d(x, filters, 1, 1), bias), scale, offset)

    vectors = parts_of([(3,)] * 3)
    check_two_orders(network, x, *device.replicate((distinct((2, 2, 3, 3)), *vectors)))


def test_shapes_that_depend_on_data(device):
    images = distinct((5, 5, 4, 3))
    x, keep = device.shard((images, np.array([True, False, True, False, False])))
    for op, judge in CASES.values():
        check(device, op(x[keep]), [judge(images[[0, 2]]), judge(images[:0])])
    pdev.check_gradients(lambda x: nn.avg_pool(nn.conv2d(x[keep], FILTERS), 2), x)


def test_integers_numbers_and_lists():
    for name in ("sigmoid", "gelu", "softmax", "layer_norm", "avg_pool", "logsumexp"):
        op, judge = CASES[name]
        x = distinct(SHARDS[0], "uint8")
        check("host", op(x), judge(x.astype(float)))
    x = distinct(SHARDS[0], "int8")
    check("host", nn.max_pool(x, 2), CASES["max_pool"][1](x.astype(float)).astype("int8"))
    check("host", nn.conv2d(x, np.ones((1, 1, 3, 1), "int8")), x.sum(3, float, keepdims=True))
    check("host", nn.relu([-1, 2]), np.array([0, 2]))
    for op, expected in ((nn.relu, 0.0), (nn.sigmoid, 0.5), (nn.gelu, 0.0), (nn.logsumexp, 0.0)):
        check("host", op(0.0), np.float64(expected))
        check_two_orders(op, 0.7)
    check("host", nn.sparse_softmax_cross_entropy([0, 0], 1), np.log(2))
    check_two_orders(lambda x: nn.sparse_softmax_cross_entropy(x, 1), VECTOR)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
def test_logits_of_ten_thousand(device, dtype):
    logits = np.array([[1e4, -1e4, 0], [1e4, 1e4, -1e4]], dtype)
    x, labels, half = device.replicate(logits), [1, 0], np.log(2)
    positive = logits > 0
    for op, value, slope in [
        (nn.sigmoid, [[1, 0, 0.5], [1, 1, 0]], [[0, 0, 0.25], [0, 0, 0]]),
        (nn.gelu, logits * positive, positive + (logits == 0) / 2),
        (lambda x: nn.gelu(x, True), logits * positive, positive + (logits == 0) / 2),
        (nn.softmax, [[1, 0, 0], [0.5, 0.5, 0]], np.zeros((2, 3))),
        (
            nn.log_softmax,
            [[0, -2e4, -1e4], [-half, -half, -2e4 - half]],
            [[-2, 1, 1], [-0.5, -0.5, 1]],
        ),
        (lambda x: nn.logsumexp(x, 1), [1e4, 1e4 + half], [[1, 0, 0], [0.5, 0.5, 0]]),
        (
            lambda x: nn.sparse_softmax_cross_entropy(x, labels),
            [2e4, half],
            [[1, -1, 0], [-0.5, 0.5, 0]],
        ),
        (nn.layer_norm, standardized(logits.astype(float)), np.zeros((2, 3))),
    ]:
        with pdev.GradientTape() as outer:
            outer.watch(x)
            with pdev.GradientTape() as tape:
                tape.watch(x)
                y = op(x)
            gradient = tape.gradient(y, x)
        check(device, y, np.asarray(value, dtype))
        check(device, gradient, np.asarray(slope, dtype))
        assert np.isfinite(np.asarray(outer.gradient(gradient, x))).all()


def test_masked_and_infinite_logits():
    x = np.array([[0, -np.inf, 0], [-np.inf] * 3, [1e4, np.inf, 0], [np.nan, 1e4, 0]])
    assert_same(nn.logsumexp(x, 1), [np.log(2), -np.inf, np.inf, np.nan])
    assert_same(nn.logsumexp(np.zeros((2, 0)), 1), [-np.inf] * 2)
    assert_same(nn.softmax(x[0]), [0.5, 0, 0.5])
    slope = pdev.grad(lambda x: nn.logsumexp(nn.logsumexp(x, 1)))(x[:2])
    assert_same(slope, [[0.5, 0, 0.5], [0, 0, 0]])
    assert_same(pdev.grad(nn.sparse_softmax_cross_entropy)(x[0], 0), [-0.5, 0, 0.5])
    ends = [-np.inf, np.inf, np.nan]
    for op in (nn.relu, nn.gelu, lambda x: nn.gelu(x, True)):
        assert_same(op(ends), [0, np.inf, np.nan])
    assert_same(nn.sigmoid(ends), [0, 1, np.nan])


def test_many_rows_of_few_classes():
    x = distinct((100, 7)) * 30
    assert_same(nn.softmax(x), special.softmax(x, 1))
    assert_same(nn.log_softmax(x), special.log_softmax(x, 1))
    assert_same(nn.logsumexp(x, 1), special.logsumexp(x, 1))
    assert_same(nn.sparse_softmax_cross_entropy(x, labels_for(x)), cross_entropy(x, labels_for(x)))


@pytest.mark.parametrize(("dtype", "far"), [("float64", 37), ("float32", 12)])
def test_gelu_keeps_its_relative_precision_far_into_the_tail(dtype, far):
    x = np.linspace(-far, far, 40_000, dtype=dtype)
    error = np.asarray(nn.gelu(x)) / (x * special.ndtr(x.astype(float))) - 1
    assert (abs(error) < np.finfo(dtype).eps * (8 + 2 * x * x)).all()


def test_relu_passes_nothing_at_or_below_zero():
    assert_same(pdev.grad(lambda x: nn.relu(x).sum())(np.array([-1.0, 0, 1])), [0.0, 0, 1])
    with np.errstate(divide="ignore"):
        slope = pdev.grad(lambda x: np.sqrt(nn.relu(x)).sum())(np.array([-1.0, 4]))
    assert_same(slope, [0, 0.25])


def test_div_no_nan_by_zero(device):
    x = pdev.Variable(device.pack([[1.0, np.inf, 0.0], [6.0, np.nan, 1.0]], "float32"))
    y = pdev.Variable(device.pack([[0.0, 0.0, -0.0], [2.0, 0.0, 0.0]], "float32"))
    with pdev.GradientTape() as tape:
        z = pdev.div_no_nan(x, y)
    for tensor, first in zip([z, *tape.gradient(z, [x, y])], (3, 0.5, -1.5)):
        check(device, tensor, [np.zeros(3, "float32"), np.array([first, 0, 0], "float32")])
    check(device, pdev.div_no_nan(x, 0), [np.zeros(3, "float32")] * 2)
    check("host", pdev.div_no_nan([[1], [2]], [0, 2]), np.array([[0, 0.5], [0, 1]]))
    check("host", pdev.div_no_nan(1, 0), np.float64(0))
    check_two_orders(lambda x, y: abs(pdev.div_no_nan(x, y)), *parts_of([(2, 3), (3,)], complex))


# Labels


def test_one_hot(devices):
    device, labels = devices(3), np.array([[0, 3], [2, 2]], "uint8")
    hot = np.array_split(np.eye(4, dtype="float32")[labels], 3)
    check(device, nn.one_hot(device.shard(labels), 4), hot)
    by_class = np.moveaxis(np.eye(4, dtype=bool)[labels], 2, 0)
    check("host", nn.one_hot(labels, 4, dtype=bool, axis=0), by_class)
    check("host", nn.one_hot(True, 2), np.array([0, 1], "float32"))


@pytest.mark.parametrize("label", [3, -1, 2**40])
def test_a_label_out_of_range_is_named(device, label):
    logits, labels = np.zeros((4, 3)), np.array([0, 1, 2, label])
    for op in (nn.sparse_softmax_cross_entropy, lambda _, labels: nn.one_hot(labels, 3)):
        with pytest.raises(ValueError, match=rf"label {label} at position \[3\].* 0 to 2"):
            op(logits, labels)
        with pytest.raises(ValueError, match=rf"label {label} at position \[1\]") as caught:
            device.gather(op(*device.shard((logits, labels))))
        assert device.components[1] in "".join(caught.value.__notes__)


# Windows


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


paddings = st.just("same") | st.tuples(pairs(0, 3), pairs(0, 3))


@settings(max_examples=30)
@given(pairs(5, 9), pairs(1, 3), pairs(1, 3), pairs(1, 3), paddings, pairs(1, 2))
def test_any_convolution(size, window, channels, strides, padding, dilations):
    x, filters = parts_of([(2, *size, channels[0]), (*window, *channels)])

    def op(x, filters):
        return nn.conv2d(x, filters, strides, padding, dilations=dilations)

    assert_same(op(x, filters), convolved(x, filters, strides, padding, dilations))
    pdev.check_gradients(op, x, filters)


@settings(max_examples=30)
@given(pairs(4, 7), pairs(1, 4), pairs(1, 3), paddings)
def test_any_pool(size, window, strides, padding):
    if padding != "same":
        padding = [[side % n for side in pair] for pair, n in zip(padding, window)]
    x = distinct((2, *size, 2))
    for op, reduce in ((nn.max_pool, np.nanmax), (nn.avg_pool, np.nanmean)):
        assert_same(op(x, window, strides, padding), pooled(reduce, x, window, strides, padding))
        pdev.check_gradients(lambda x, op=op: op(x, window, strides, padding), x)


@pytest.mark.parametrize("shape", [(300, 8, 8, 2), (2, 150, 90, 2)])
def test_a_convolution_in_many_pieces(shape):
    x, filters = parts_of([shape, (3, 3, 2, 2)])
    assert_same(nn.conv2d(x, filters, 1, "same"), convolved(x, filters, padding="same"))
    pdev.check_gradients(lambda x, filters: nn.conv2d(x, filters, 1, "same"), x, filters)


def test_a_convolution_never_holds_all_its_patches():
    x, filters = pdev.ones((1, 400, 400, 2)), pdev.ones((7, 7, 2, 2))
    tracemalloc.start()
    nn.conv2d(x, filters, padding="same")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * x.nbytes


def test_the_usual_spellings_of_strides_and_padding():
    x = distinct(SHARDS[0])
    expected = convolved(x, FILTERS, (2, 1), ((1, 1), (2, 2)))
    for strides, padding in [
        ([2, 1], [1, 2]),
        ([1, 2, 1, 1], [[0, 0], [1, 1], [2, 2], [0, 0]]),
        (np.array([2, 1]), np.array([[1, 1], [2, 2]])),
    ]:
        assert_same(nn.conv2d(x, FILTERS, strides, padding), expected)
    assert_same(nn.conv2d(x, FILTERS, np.int64(1), "SAME"), convolved(x, FILTERS, padding="same"))
    assert_same(nn.conv2d(x, FILTERS, padding="VALID"), convolved(x, FILTERS))


def test_an_image_split_by_rows_convolves_through_its_halo(devices):
    device, x = devices(4), distinct((1, 3, 4, 3))

    def op(rows):
        return nn.conv2d(pdev.halo(rows, 1, axis=1), FILTERS)

    rows = device.shard(x, axis=1)
    assert_same(device.gather(op(rows), 1), convolved(x, FILTERS, padding=((1, 1), (0, 0))))
    pdev.check_gradients(op, rows)
    for empty in (nn.conv2d(rows, FILTERS, 1, "same"), nn.max_pool(rows, 3, 1, 1)):
        assert device.unpack(empty)[3].shape[:3] == (1, 0, 4)


def test_pixels_that_tie_share_the_gradient_of_max_pool():
    x = np.array([[5, 5, -np.inf], [5, 1, -np.inf]]).reshape(1, 2, 3, 1)
    slope = pdev.grad(lambda x: nn.max_pool(x, 2, padding="same").sum())(x)
    assert_same(slope[0, :, :, 0], [[1 / 3, 1 / 3, 0.5], [1 / 3, 0, 0.5]])


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "real numbers", lambda x: nn.relu(x * 1j)),
        (TypeError, "real numbers", lambda x: nn.softmax(x.astype("U3"))),
        (np.exceptions.AxisError, "axis 4", lambda x: nn.softmax(x, 4)),
        (np.exceptions.AxisError, "axis -5", lambda x: nn.logsumexp(x, -5)),
        (np.exceptions.AxisError, "axis 4", lambda x: nn.layer_norm(x, axis=4)),
        (ValueError, "epsilon", lambda x: nn.layer_norm(x, epsilon=-1)),
        (ValueError, "last axis", lambda x: nn.bias_add(x, np.ones(1))),
        (ValueError, "logits come first", lambda x: nn.sparse_softmax_cross_entropy(x[..., 0], x)),
        (TypeError, "astype", lambda x: nn.sparse_softmax_cross_entropy(x, x[..., 0])),
        (TypeError, "astype", lambda x: nn.one_hot(x, 3)),
        (ValueError, "negative", lambda x: nn.one_hot(x > 0, -1)),
        (ValueError, "batch, height, width, channels", lambda x: nn.conv2d(x[0], FILTERS)),
        (ValueError, "in channels, out channels", lambda x: nn.conv2d(x, FILTERS[0])),
        (ValueError, "have 2 channels", lambda x: nn.conv2d(x[..., :2], FILTERS)),
        (ValueError, "does not fit", lambda x: nn.conv2d(x, FILTERS, dilations=4)),
        (ValueError, "does not fit", lambda x: nn.conv2d(x[:, :2], FILTERS)),
        (ValueError, "does not fit", lambda x: nn.max_pool(x, 5)),
        (ValueError, "strides must be", lambda x: nn.conv2d(x, FILTERS, 0)),
        (ValueError, "strides must be", lambda x: nn.conv2d(x, FILTERS, "same")),
        (ValueError, "window must be", lambda x: nn.max_pool(x, 2.0)),
        (ValueError, "window must be", lambda x: nn.max_pool(x, (2, 2, 2, 1))),
        (ValueError, "padding must be", lambda x: nn.conv2d(x, FILTERS, 1, "full")),
        (ValueError, "padding must be", lambda x: nn.conv2d(x, FILTERS, 1, -1)),
        (ValueError, "padding must be", lambda x: nn.conv2d(x, FILTERS, 1, (1, (0, 1)))),
        (ValueError, "less than the window", lambda x: nn.avg_pool(x, 2, padding=2)),
    ],
)
def test_bad_input_raises_at_its_own_line(device, error, message, call):
    images = distinct(SHARDS[0])
    for x in (images, device.shard(images)):
        with pytest.raises(error, match=message):
            call(x)
