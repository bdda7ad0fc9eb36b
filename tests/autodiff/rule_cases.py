"""A case for every gradient rule: a name, a function of arrays or tensors, and its arguments.

A case is written as an expression. Its arguments are the letters of `SHAPES` that it mentions.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.special

ROWS = object()  # the length that differs between shards
SHAPES = {
    **dict.fromkeys("xy", (ROWS, 4)),
    **dict.fromkeys("pq", (ROWS, 4)),  # between 0 and 1
    **dict.fromkeys("uv", (4,)),
    "w": (ROWS,),
    "t": (2, ROWS, 4),
    "a": (ROWS, ROWS),  # well conditioned, and positive definite by either triangle
    "m": (2, ROWS, ROWS),  # likewise
    "s": (),
}


def _draw(letter, rows, is_complex):
    shape = tuple(rows if length is ROWS else length for length in SHAPES[letter])
    rng = np.random.default_rng([ord(letter), rows])
    values = rng.uniform(0.2, 0.8, shape)
    if letter not in "pq":
        values = 2 * values * rng.choice([-1, 1], shape)
    if is_complex:
        values = values + 1j * rng.uniform(-0.7, 0.7, shape)
    if letter in "am":
        values = values / 2 + np.diag(np.arange(rows) + 3.0)
    return np.asarray(values)


class Case(NamedTuple):
    name: str
    function: Callable
    letters: str
    is_complex: bool
    has_static_shape: bool

    def arguments(self, rows=3):
        return [_draw(letter, rows, self.is_complex) for letter in self.letters]


def assigned(x, index, value):
    x = x.copy()
    x[index] = value
    return x


def updated(x, update):
    x = x.copy()
    update(x)
    return x


def adjoint(x):
    return x.conj().mT


def with_nan(x):
    return np.where(np.array([0, 1, 0, 0], bool) & (x.real > 0), np.nan, x)


def scaled(vectors, values, others=None):
    """A product of factors that hides their vectors' phases, and is not just the input."""
    return vectors * np.sin(values)[..., None, :] @ (adjoint(vectors) if others is None else others)


def beyond(basis, count):
    """The projection onto the columns of a basis after the first few."""
    return basis[:, count:] @ adjoint(basis[:, count:])


_NAMES = {
    **{f.__name__: f for f in (assigned, updated, adjoint, with_nan, scaled, beyond)},
    "np": np,
    "la": np.linalg,
    "special": scipy.special,
    "windows": np.lib.stride_tricks.sliding_window_view,
}


def _cases(sources, *, also_complex=False, has_static_shape=True):
    for source in sources:
        letters = "".join(sorted(set(re.findall(r"(?<![\w.'])\w\b(?![='])", source)) & set(SHAPES)))
        function = eval(f"lambda {', '.join(letters)}: {source}", _NAMES)
        for is_complex in [False, True] if also_complex else [False]:
            name = f"{source} (complex)" if is_complex else source
            yield Case(name, function, letters, is_complex, has_static_shape)


def _ufunc_sources(takes_complex):
    """Every elementwise ufunc of floats. Adding an argument keeps a step's result on the tape."""
    for f in dict.fromkeys(f for f in vars(np).values() if isinstance(f, np.ufunc)):
        name, loops = f"np.{f.__name__}", {types.split("->")[0] for types in f.types}
        if f.signature or "d" * f.nin not in loops or ("D" * f.nin in loops) != takes_complex:
            continue
        call = f"{name}({'1 + p' if f is np.arccosh else ', '.join('pq'[: f.nin])})"
        yield f"{call} + p" if f.nout == 1 else f"[z + p for z in {call}]"
        if (f.nin, f.nout) == (2, 1) and "dd->d" in f.types:
            # With AVX-512, NumPy's own reduction along a row is wrong for these two.
            reduced = "(p.T.copy(), 0)" if f in (np.power, np.arctan2) else "(p, 1)"
            yield f"{name}.reduce{reduced}[:, None] + {name}.accumulate(p, 1) + p"


_REAL_OR_COMPLEX = """
    x + u
    s - x
    x * w[:, None]
    2 / x
    x**2
    x**3
    p**-1.5
    x**0
    x**1
    2**x
    p**s
    x ** np.arange(4)
    np.power(x, 2)
    abs(x)
    np.sign(x) * y
    np.arcsinh(x / 2)
    np.arccosh(x + 3)
    np.add(x, y, dtype=complex)
    np.divide(x, y, out=x * x, where=y.real > 0)
    np.where(y.real > 0, np.exp(x, where=y.real > 0, out=None), 0)
    np.multiply.outer(w, x)
    np.subtract.reduce(t, 0, initial=2)
    np.divide.reduce(t, -1, keepdims=True)
    np.subtract.accumulate(x)
    np.add.reduce(x, where=y.real > 0)
    np.multiply.reduce(x, where=np.array([True, False, True, True]))
    x.real * y.imag
    (x * (2 + 3j)).imag
    (x + 1j * y) * x
    x.astype(complex) ** 2
    np.where(x.real > 0, x, u)
    np.where(y.real > 0, 2, x)
    np.round(x) + x
    np.nan_to_num(with_nan(x))
    np.sinc(x)
    np.sinc(x / 500)
    np.angle(x + 0.1j)
    np.angle(x + 0.1j, deg=True)
    np.select([x.real > 1, y.real > 0], [x, u], s)
    np.choose((x.real > 0) * 1 + (y.real > 0), [x, u, 3])
    np.polyval(u, x)
    np.linspace(u, v, 3, axis=1)
    np.linspace(s, 2, 4, endpoint=False, retstep=True)
    np.logspace(u, s, 3, base=2)
    np.zeros_like(x) + np.ones_like(x) * x
    np.full_like(x, s)

    x @ y.T
    x @ u
    w @ x
    u @ v
    t @ y.T
    t @ u
    w @ t
    a @ t
    m @ t
    m[:, None] @ t
    np.vecdot(t, y)
    np.matvec(t, u)
    np.vecmat(w, t)
    np.vecdot(x, y, axis=0, keepdims=True)
    la.vecdot(t, x, axis=-2)
    la.matmul(a, x)
    np.dot(x, s)
    np.dot(2.0, x)
    np.dot(u, v)
    x.dot(u)
    np.dot(t, y.T)
    np.dot(x, t.mT)
    np.dot(w, t)
    np.inner(t, x)
    np.inner(x, u)
    np.inner(s, x)
    np.vdot(x, y)
    np.outer(x, u)
    la.outer(w, u)
    np.kron(x, u)
    np.kron(t[:, :2, :2], a)
    np.kron(s, u)
    np.tensordot(t, x)
    np.tensordot(w, u, 0)
    np.tensordot(t, x, ([2, 1], [1, 0]))
    la.tensordot(x, t, axes=(0, -2))
    la.multi_dot([w, a, x, u])
    la.multi_dot([np.eye(4, dtype='u1') * 200] * 2 + [u / 1e4])
    np.einsum('ij,kj->ik', x, y)
    np.einsum('ij,j', x, u)
    np.einsum('...j,...j', t, x)
    np.einsum('i...,i->...', x, w)
    np.einsum('ij,k->i', x, u)
    np.einsum('ij,ij->', x[:, :1], y)
    np.einsum('ij->ji', x)
    np.einsum('ij->', x)
    np.einsum('ii', a)
    np.einsum('bii->ib', m)
    np.einsum('ii,ij,,j->j', a, x, s, u, optimize=True)
    np.einsum(x, [0, 1], t, [..., 0, 1], [1, ...])
    np.einsum(x, [30, 1], u, [2])
    np.cross(x[:, :3], u[1:])
    np.cross(x.T[:3], y[:, 1:], axisa=0, axisc=0)
    la.cross(x.T[:3], y.T[1:], axis=0)
    np.convolve(w, u)
    np.convolve(u[:2], x.ravel(), 'same')
    np.convolve(w, u, 'valid')
    np.correlate(w, u)
    np.correlate(w, u, 'full')
    np.correlate(u[:2], x.ravel(), 'same')
    np.correlate(x.ravel(), u, 'same')
    np.vander(w)
    np.vander(w, 3, True)
    np.trace(x, 1)
    la.trace(m)

    x.sum()
    t.sum(0)
    t.sum((0, -1))
    t.sum(1, keepdims=True)
    x.mean()
    t.mean(1)
    t.mean((-1, 1), keepdims=True)
    x.prod()
    t.prod((2, 0), initial=2)
    (x * [1, 0, 1, 1] + y * [1, 0, 0, 0]).prod(1)
    x.var()
    t.var((0, 1), ddof=1)
    np.var(x, 1, correction=1, keepdims=True)
    np.var(x, 1, mean=0.5)
    x.std(0)
    np.ptp(x.real, 1)
    np.average(x, 1)
    np.average(x, weights=p)
    np.average(t, 1, w + 3, returned=True)
    np.average(t, (2, 1), p.T, keepdims=True)
    np.cov(x)
    np.cov(x, y, False, ddof=0)
    np.cov(w)
    x.cumsum()
    t.cumsum(1)
    x.cumprod()
    t.cumprod(-2)
    np.nancumsum(with_nan(x), 1)
    np.nancumprod(with_nan(x))
    np.cumulative_sum(x, axis=-1, include_initial=True)
    np.cumulative_prod(w, include_initial=True)
    np.diff(x, 2)
    np.diff(x, axis=0, prepend=s, append=y)
    np.diff(x, prepend=0)
    np.ediff1d(x)
    np.trapezoid(x, dx=s)
    np.trapezoid(x, w, axis=0)
    np.trapezoid(x, y)
    np.gradient(x)
    np.gradient(x, 0.5, axis=1, edge_order=2)
    np.gradient(x, np.cumsum(abs(u)), axis=-1, edge_order=2)
    np.gradient(u, [0, 1, 3, 4])
    np.sort(x)
    np.sort(t, 1)
    np.sort(x, None)
    np.sort_complex(w)

    x.reshape(2, -1)
    x.reshape(2, -1, order='F')
    x.ravel('F')
    x.flatten()
    x[:, None].squeeze(1)
    np.expand_dims(x, (0, -1))
    np.atleast_3d(x)
    t.T
    t.transpose(1, -1, 0)
    la.matrix_transpose(t)
    t.swapaxes(0, 2)
    np.moveaxis(t, (0, 1), (2, 0))
    np.rollaxis(t, 2)
    np.rollaxis(t, 0, -1)
    np.rollaxis(t, 0, 3)
    np.flip(t, (0, 1))
    np.fliplr(x)
    np.flipud(x)
    np.rot90(t, 3, (2, 1))
    np.broadcast_to(u, (2, 3, 4))
    np.broadcast_arrays(w[:, None], u)
    np.concatenate([x, np.ones((1, 4)), y])
    np.concatenate([x, y[:, :1]], -1)
    np.concatenate([x, s, u], None)
    np.stack([x, y, x], -2)
    np.stack([s, 2.0])
    np.vstack([x, u])
    np.hstack([x, a])
    np.hstack([w, s, [1, 2]])
    np.dstack([x, y])
    np.column_stack([w, x])
    np.block([[a, x], [x.T, np.eye(4)]])
    np.block([s, u, 1])
    np.append(x, s)
    np.append(x, y, 1)
    np.split(x, 2, 1)
    np.array_split(x, 2)
    np.hsplit(x, [1])
    np.vsplit(t, 2)
    np.dsplit(t, [1, 3])
    np.unstack(x, axis=1)
    np.meshgrid(w, u, [1.0, 2.0])
    np.meshgrid(w, u, indexing='ij', sparse=True)
    np.tile(x, (2, 1, 2))
    np.repeat(x, 2)
    np.repeat(x, np.array([0, 3, 1, 2]), 1)
    np.resize(x, (5, 7))
    np.roll(x, 3)
    np.roll(t, (1, -1), (1, 2))
    np.delete(x, [0, 2], 1)
    np.delete(x, slice(None, None, 3))
    np.insert(x, 1, w, 1)
    np.insert(u, [0, 2, 2], s)
    np.diag(w, -1)
    np.diag(x, 1)
    np.diagflat(x[:, :2])
    np.diagonal(t, 1, 0, 2)
    la.diagonal(m)
    np.tril(t, 1)
    np.triu(x)
    np.triu(w)
    windows(x, 3, 1)
    np.pad(x, ((1, 0), (2, 3)), constant_values=5)
    np.pad(x, 2, 'edge')
    np.pad(x, (1, 6), 'wrap')
    np.pad(x, 5, 'reflect')
    np.pad(w, 2, 'symmetric')
    np.take(x, [[0, 0], [-1, 2]], -1)
    np.take(x, 1, 1)
    np.take(x, [3, 3, 1])
    np.take(x, [5, -7], 1, mode='wrap')
    np.take(x, (y.real > 0) * 9, 1, mode='clip')
    np.take_along_axis(x, (y.real > 0) * 2, 1)
    np.take_along_axis(x[:, :1], np.array([[0, 0]]), 1)
    np.compress([True, False, True], x, 1)
    x[1:, ::-2]
    x[..., 1]
    x[:, [0, 0, 2]]
    assigned(x, np.s_[:, 1], w)
    assigned(x, np.s_[:, [0, 0, 2]], u[:3])
    updated(x, lambda z: np.multiply(z, y, out=z))
    updated(x, lambda z: np.exp(y, out=z))
    updated(x, lambda z: np.copyto(z, u, where=y.real > 0))
    updated(x, lambda z: np.fill_diagonal(z, u[:2]))
    updated(x, lambda z: np.fill_diagonal(z.T, 0))
    updated(x, lambda z: z.put([1, 5, 1], u))
    updated(x, lambda z: np.put_along_axis(z, (y.real > 0) * 2, y, 1))
    updated(x, lambda z: np.putmask(z, y.real > 0, u[:3]))
    updated(x, lambda z: np.place(z, y.real > 0, u))
    updated(x, lambda z: np.exp(w, out=z[:, 0]))
    updated(x, lambda z: np.add.at(z, np.s_[:, [0, 0]], y[:, :2]))

    la.solve(a, w)
    la.solve(m, w)
    la.solve(m, x)
    la.solve(a, t)
    la.inv(m)
    la.pinv(t)
    la.pinv(x.T)
    la.pinv(x[:, :2] @ a[:2])
    la.pinv(a, hermitian=True)
    la.det(m)
    la.slogdet(m)
    la.matrix_power(m / 3, 5)
    la.matrix_power(a, -2)
    la.matrix_power(a, 0)
    la.tensorinv(a[:, None])
    la.tensorsolve(a[:, None, :], w)
    la.cholesky(m)
    la.cholesky(a, upper=True)
    la.qr(t)
    la.qr(x.T)
    la.qr(x, 'r')
    beyond(la.qr(x.T[:, :2], 'complete').Q, 2)
    la.eigvalsh(m)
    la.eigh(a, 'U').eigenvalues
    scaled(*la.eigh(m)[::-1])
    scaled(*la.eigh(a, 'U')[::-1])
    la.svdvals(t)
    la.svd(x).S
    la.svd(a, compute_uv=False, hermitian=True)
    scaled(*la.svd(t, full_matrices=False))
    scaled(*la.svd(x.T, full_matrices=False))
    scaled(*la.svd(a, hermitian=True))
    beyond(la.svd(x.T[:, :2]).U, 2)
    beyond(adjoint(la.svd(x[:2]).Vh), 2)
    la.eigvals(a + 0j).sum() ** 2
    (lambda values, vectors: (values, abs(vectors)))(*la.eig(m + 0j))
    la.norm(t)
    la.norm(x, axis=1, keepdims=True)
    la.norm(t, 'fro', (2, 0))
    la.norm(t, 'nuc', (2, 1), True)
    la.matrix_norm(t, ord=2)
    la.vector_norm(t)
    la.vector_norm(t, axis=(0, 2), ord=3)
    la.vector_norm(x, ord=np.inf, keepdims=True)
    la.norm(w, 0) * w
    la.cond(a)
    la.cond(m, 'fro')

    np.fft.fft(x)
    np.fft.fft(x, 7, 0, 'ortho')
    np.fft.ifft(x, 3, norm='forward')
    np.fft.irfft(x)
    np.fft.irfft(x, axis=0)
    np.fft.irfft(x, 5)
    np.fft.irfft(x, 11, norm='ortho')
    np.fft.hfft(x, 4)
    np.fft.fft2(t)
    np.fft.ifft2(x, (2, 5))
    np.fft.fftn(t, (-1, 3), (1, 0))
    np.fft.ifftn(t)
    np.fft.irfft2(t)
    np.fft.irfftn(t, (3, 5), (2, 1))
    np.fft.fftshift(x)
    np.fft.ifftshift(x, 0)
"""
_REAL = """
    x % y
    np.fmod(x, y / 3)
    np.copysign(x, y)
    np.arctan2(x, y)
    np.arctan2(50 * x, np.uint8([100, 200, 30, 1]))
    np.roll(w, np.uint8(1))
    np.clip(x, -1, u, out=y * 2, where=y > 0)
    np.heaviside(np.arange(4.0), x)
    np.ldexp(x, np.arange(4))
    np.maximum(x, 0)
    np.minimum(u, x)
    np.fmax(with_nan(x), y)
    np.logaddexp.reduce(t, (0, 2))
    np.fmin.reduce(with_nan(x), 1)
    np.clip(x, -1, 1)
    np.clip(x, u, y)
    np.clip(x, y, None)
    np.clip(x, None, s)
    np.i0(3 * x)
    np.unwrap(4 * x)
    np.fix(x) + x
    x.max()
    t.min((0, 2), keepdims=True)
    x.max(1, initial=1)
    np.max(x, 1, where=y > 0, initial=-9)
    np.min(x, where=u > 0, initial=9)
    np.nanmax(with_nan(x), 1)
    np.nanmin(with_nan(x), 1)
    np.nanmax(with_nan(x), where=y > 0, initial=-9)
    np.nanmin(with_nan(x), where=y > 0, initial=9)
    np.partition(x, 1)[:, 1]
    np.sort(np.partition(x, (2, 5), None)[:2])
    np.median(x)
    np.median(t, (0, 1), overwrite_input=True)
    np.nanmedian(with_nan(x), 1, keepdims=True)
    np.quantile(x, 0.3, 1)
    np.quantile(t, [0.1, 0.5], (2, 0), method='hazen', keepdims=True)
    np.percentile(x, [20, 100], method='nearest')
    np.nanquantile(with_nan(x), 0.4)
    np.nanpercentile(with_nan(x), [40, 45], 1)
    np.interp(x, np.sort(u), v)
    np.interp(x, [-1, 0, 1], u[:3], left=5, right=6)
    np.interp(x, np.int8([-100, 100, 120]), np.uint8([200, 100, 0]))
    np.corrcoef(x)
    la.eigh(a).eigenvectors ** 2
    np.fft.rfft(x)
    np.fft.rfft(x, axis=0)
    np.fft.rfft(x, 7, norm='forward')
    np.fft.ihfft(x, 3)
    np.fft.rfft2(x)
    np.fft.rfftn(t, (3, 3), (0, 2))
    special.betainc(2.0, 1.5, p)
    special.zeta(3.0, p)
    special.jv(np.uint8([0, 1, 2, 3]), p)
    special.xlogy(p, np.uint8([100, 200, 3, 7]))
"""
# These give shapes or dtypes that only the devices know.
_DATA_DEPENDENT = """
    x[x.real > 0].mean()
    x[x.real > 0].var()
    x[x.real > 0] * s
    np.extract(x.real > 0, y)
    np.repeat(u, (u.real > 0) * 2 + 1)
    np.bincount((x.real > 0).sum(1), w.real)
    la.lstsq(np.vstack([x, y, x**2]), np.tile(w, 3) + 1)
    la.lstsq(x[:2], y[:2])
    la.lstsq(np.vander([1, 2, 3, 5], 2), u)
    np.real_if_close(x + 0j)
    abs(la.eigvals(a))
    abs(la.eig(a).eigenvectors)
    abs(la.eigvals(a - 3 * a.T))
"""
_SKIPPING = ["sum", "prod", "mean", "var", "std"]
_SPECIAL = {
    "p": "erf erfc erfcx erfi erfinv erfcinv dawsn ndtr log_ndtr ndtri expit log_expit logit entr "
    "gamma gammaln loggamma rgamma digamma expi exp1 expm1 log1p exp2 exp10 cbrt j0 j1 y0 y1 i0 i1 "
    "i0e i1e k0 k1",
    "2, p": "gammainc gammaincc jv yv yn iv kv ive",
    "p, q": "beta betaln xlogy xlog1py rel_entr kl_div",
}


def _lines(text):
    return [line.strip() for line in text.splitlines() if line.strip()]


CASES = [
    *_cases(_ufunc_sources(takes_complex=True), also_complex=True),
    *_cases(_ufunc_sources(takes_complex=False)),
    *_cases(_lines(_REAL_OR_COMPLEX), also_complex=True),
    *_cases(_lines(_REAL)),
    *_cases(_lines(_DATA_DEPENDENT), also_complex=True, has_static_shape=False),
    *_cases([f"np.{f}(x, 1, where=abs(y) < 1.5)" for f in _SKIPPING], also_complex=True),
    *_cases([f"np.nan{f}(with_nan(x), 1)" for f in _SKIPPING], also_complex=True),
    *_cases([f"np.nan{f}(with_nan(x), where=y > 0)" for f in _SKIPPING]),
    *_cases(
        [f"la.norm(x, {o}, 1)" for o in (1, 2, 0.5, -1, "np.inf", "-np.inf")], also_complex=True
    ),
    *_cases([f"la.norm(x, {o})" for o in (1, -1, -2, "np.inf", "-np.inf")], also_complex=True),
    *_cases([f"special.{f}({args})" for args, names in _SPECIAL.items() for f in names.split()]),
]
