"""The error function and its complement."""

from pypto.backends.cpu.loop import Value, fma, select
from pypto.backends.cpu.maths.exponential import bounded_exp2, wide_exp
from pypto.backends.cpu.maths.floats import at_most, copysign, fabs, in_f64, polynomial

# erf(x) / x - 1 in x**2, up to x = 1
_NEAR = -0.00056312163, 0.004917484, -0.026711227, 0.11280175, -0.37612325, 0.12837912
# log2(erfc(x)), from 1 to 4
_FAR = -0.0015423383, 0.02044711, -0.12532769, -0.9478614, -1.6095773, -0.004555325
# erfc(x) * exp(x**2) / t in t = 2 / (2 + x), up to x = 10.5
_SCALED = (
    *(0.0363176589058, -0.194296493361, 0.389895154612, -0.302267419708),
    *(-0.00990213116642, 0.0278014625367, 0.0580890651079, 0.184700828899),
    *(0.245335870792, 0.282236820403, 0.28208918662),
)


def erf(x: Value) -> Value:
    size = at_most(fabs(x), 4)
    near = fma(size, polynomial(size * size, *_NEAR), size)
    far = 1 - bounded_exp2(polynomial(size, *_FAR))
    return copysign(select(size < 1, near, far), x)


@in_f64
def erfc(x: Value) -> Value:
    t = 2 / (2 + fabs(x))
    tail = t * polynomial(t, *_SCALED) * wide_exp(-x * x)
    return select(x < 0, 2 - tail, tail)
