"""A Warp program. `results()` runs it on whichever library is passed in as `wp`."""

import enum
from typing import Any

import numpy as np

wp = globals()["wp"]

COUNT = 37
GRAVITY = wp.constant(wp.vec3(0.0, -9.5, 0.0))
WEIGHTS = [0.5, 0.25, 2.0]
METHOD = "sum"


class Kind(enum.IntEnum):
    BALL = 1
    BOX = 2


class Flags(enum.IntFlag):
    FIXED = 1
    HIDDEN = 4


class vec5(wp.types.vector(length=5, dtype=float)):
    pass


class mat56(wp.types.matrix(shape=(5, 6), dtype=float)):
    pass


@wp.struct
class Particle:
    kind: wp.uint8
    x: wp.vec3
    v: wp.vec3


@wp.struct
class Model:
    dt: float
    seed: Particle
    masses: wp.array[float]


@wp.struct
class Complex:
    re: float
    im: float


@wp.func
def add(a: Complex, b: Complex):
    return Complex(a.re + b.re, a.im + b.im)


@wp.func
def mul(a: Complex, b: Complex):
    return Complex(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)


@wp.func
def mul(a: wp.vec3, b: wp.vec3):  # noqa: F811
    return wp.cw_mul(a, b)


@wp.func
def total(v: wp.types.vector(length=Any, dtype=wp.Float)):
    result = v.dtype(0.0)
    for k in range(len(v)):
        result += v[k]
    return result


@wp.func
def affine(x: float, scale: float = 2.0, shift: wp.vec2 = wp.vec2(1.0, 3.0)):
    return x * scale + shift[1]


@wp.func
def split(x: float) -> tuple[int, float]:
    return int(x), wp.frac(x)


@wp.func
def square(x: float):
    return x * x


@wp.func
def twice(f: wp.Function, x: float):
    return f(f(x))


@wp.func
def bump(a: wp.ref[float], b: wp.ref[float]):
    a += 1.0
    b += a


@wp.func
def shifted(pair: wp.array[float]) -> wp.fixedarray(dtype=float, shape=2):
    later = wp.zeros(2, dtype=float)
    later[0] = pair[1]
    later[1] = pair[0] + pair[1]
    return later


STEPS = [square, affine]


@wp.kernel
def integers(x: wp.array[float], n: wp.array[int], out: wp.array2d[wp.float64]):
    i = wp.tid()
    a, b = n[i], n[(i + 1) % COUNT] | 1
    out[i, 0] = wp.float64(a / b * 10000 + a // b * 100 + a % b)
    out[i, 1] = wp.float64((a * 2654435761) >> 7)
    out[i, 2] = wp.float64(wp.uint32(a) * wp.uint32(747796405) >> wp.uint32(i % 32))
    out[i, 3] = wp.float64(wp.int8(a * 9) + wp.int8(100))
    out[i, 4] = wp.float64(~a ^ (b << 3) & 0xFFFFFFFF)
    out[i, 5] = wp.float64(int(x[i]) + int(a and b) + int(not a) + int(x[i] > a) + int(-3 < a < 9))
    out[i, 6] = wp.float64(wp.cast(x[i], wp.uint32))
    out[i, 7] = wp.float64(wp.where(a % 3 == Kind.BOX, a & (Flags.FIXED | Flags.HIDDEN), Kind.BALL.value))


@wp.kernel
def loops(x: wp.array[float], n: wp.array[int], out: wp.array2d[wp.float64]):
    i = wp.tid()
    code = int(0)
    for j in range(n[i], -20, -3):
        if j % 4 == 0:
            continue
        for k in reversed(range(i % 4)):
            code = code * 3 + j - k
        if code > 5000:
            break
    steps = int(0)
    while True:
        steps += 1
        if steps * steps > i:
            root = float(steps)
            break
    out[i, 0] = wp.float64(code)
    out[i, 1] = wp.float64(root if x[i] > 0.0 else -root)
    if i % 5 == 0:
        return
    out[i, 2] = wp.float64(1.0)


@wp.kernel
def composites(x: wp.array[float], n: wp.array[int], out: wp.array2d[wp.float64]):
    i = wp.tid()
    v = vec5(x[i], 1.0, 2.0, 3.0, 4.0)
    v[i % 5] += 10.0
    v[1:3] = v[-2:]
    m = mat56(x[i])
    m[i % 5, i % 6] = 7.0
    m[:, 1] = v
    m[0] += m[i % 5]
    q = wp.types.quaternion(x=x[i], y=1.0, z=2.0, w=3.0)
    t = wp.transform(wp.vec3(1.0, 2.0, x[i]), q)
    t.p += wp.types.vector(x[i], length=3)
    out[i, 0] = wp.float64(total(v) + total(type(v)(0.5)))
    out[i, 1] = wp.float64(total(v * m) + m[-1, -(i % 6)])
    out[i, 2] = wp.float64(t.p.z + t.q.w + (q * q)[0])
    out[i, 3] = total(wp.vec3d(6.0 / (GRAVITY + wp.vec3(20.0, 20.0, 20.0 + x[i]))))
    out[i, 4] = wp.float64((wp.vec2i(n[i], 6) & wp.vec2i(5))[0] + wp.vec3i(wp.vec3(x[i]))[2] + v.length)
    out[i, 5] = wp.float64(wp.matrix_from_cols(t.p, GRAVITY)[2, 0] + wp.identity(n=3, dtype=float)[i % 3, 1])


@wp.kernel
def functions(x: wp.array[float], n: wp.array[int], out: wp.array2d[wp.float64]):
    i = wp.tid()
    whole, rest = split(x[i])
    z = Complex(x[i], 1.0)
    z = z * z + z
    chosen = square
    a = x[i]
    bump(a, a)
    v = wp.vec2(x[i])
    bump(v[0], v.y)
    out[i, 0] = wp.float64(affine(x[i]) + affine(scale=rest, x=float(whole)))
    out[i, 1] = wp.float64(z.re - z.im + (wp.vec3(x[i]) * GRAVITY)[1])
    out[i, 2] = wp.float64(twice(square, rest) + twice(wp.abs, x[i]) + chosen(x[i]))
    out[i, 3] = wp.float64(a + v[1])
    y = x[i]
    for k in range(wp.static(len(WEIGHTS))):
        y += wp.static(WEIGHTS[k]) * wp.static(STEPS[k % 2])(rest)
    if wp.static(METHOD == "sum"):
        out[i, 4] = wp.float64(y)


@wp.kernel
def arrays(x: wp.array[float], n: wp.array[int], out: wp.array2d[wp.float64]):
    i = wp.tid()
    row = out[i]
    tail = x[i::3]
    row[0] = wp.float64(tail[-1] + x[::-1][i] + float(tail.shape[0] + out.shape[1] + out.ndim))
    pair = wp.zeros(2, dtype=float)
    pair[1] = x[i]
    start = pair
    for _ in range(i % 6):
        pair = shifted(pair)
    start[0] = 5.0
    row[1] = wp.float64(pair[0] + start[1])
    wp.atomic_add(out, i % 3, 2, wp.float64(n[i]))
    wp.atomic_max(out[:, 3], i % 2, wp.float64(x[i]))
    out[0, 4] -= wp.float64(1.0)


@wp.kernel
def advance(model: Model, particles: wp.array[Particle]):
    i = wp.tid()
    p = model.seed
    p.v += GRAVITY * (model.dt / model.masses[i])
    particles[i] = p
    particles[i].x = p.x + p.v * model.dt
    particles[i].kind = wp.uint8(i * 9)


@wp.kernel
def scale(a: wp.array(dtype=Any), s: Any):
    i = wp.tid()
    a[i] = a[i] * s


@wp.overload
def scale(a: wp.array[wp.float16], s: wp.float16): ...  # noqa: F811


scale_vectors = wp.overload(scale, {"a": wp.array[wp.vec2d], "s": wp.float64})
wp.overload(scale, [wp.array[int], int])


def results():
    rng, found = np.random.default_rng(0), {}
    x = wp.array(rng.uniform(-9, 9, COUNT), dtype=float, device="cpu")
    n = wp.array(rng.integers(-50, 50, COUNT), dtype=int, device="cpu")
    for kernel in integers, loops, composites, functions, arrays:
        out = wp.zeros((COUNT, 8), dtype=wp.float64, device="cpu")
        wp.launch(kernel, dim=COUNT, inputs=[x, n], outputs=[out], device="cpu")
        found[kernel.key] = out.numpy().copy()

    model, particles = Model(), wp.zeros(COUNT, dtype=Particle, device="cpu")
    model.dt, model.masses, model.seed.v = 0.125, x, wp.vec3(1.0, 2.0, 3.0)
    wp.launch(advance, dim=COUNT, inputs=[model, particles], device="cpu")
    records = particles.numpy()
    found["structs"] = np.column_stack([records["kind"], records["x"], records["v"], [records.itemsize] * COUNT])

    halves = wp.array(x.numpy(), dtype=wp.float16, device="cpu")
    vectors = wp.ones(COUNT, dtype=wp.vec2d, device="cpu")
    wp.launch(scale, dim=COUNT, inputs=[halves, wp.float16(0.3)], device="cpu")
    wp.launch(scale_vectors, dim=COUNT, inputs=[vectors, 0.1], device="cpu")
    wp.launch(scale, dim=COUNT, inputs=[n, 3], device="cpu")
    found["generics"] = np.column_stack([halves.numpy(), vectors.numpy(), n.numpy()])

    v, m = wp.vec2(1.0, 2.5), wp.mat22(1.0, 2.0, 3.0, 4.0)
    in_python = [*(v + v), *(m * v), *(v / 2.0), *(m @ m)[1], affine(1.5), *split(2.25), wp.sqrt(np.float64(2.0))]
    found["python"] = np.array([*in_python, vec5._length_, *mat56._shape_, wp.types.type_size_in_bytes(mat56)])
    return found
