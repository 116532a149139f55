"""The error function and its complement. The polynomials are Chebyshev fits."""

from pypto.backends.cpu.loop import Value, fma, select
from pypto.backends.cpu.maths.doubles.exponential import exp
from pypto.backends.cpu.maths.doubles.pairs import exact_product
from pypto.backends.cpu.maths.floats import at_most, copysign, fabs, polynomial

# erf(x) / x - 1 in x**2, up to x = 1
_NEAR = (
    *(-7.795898827002142e-10, 1.3720064546777686e-08, -1.6208483801871705e-07),
    *(1.6447424703317362e-06, -1.492473690741966e-05, 0.00012055294904839707),
    *(-0.0008548325975389692, 0.0052239776071164225, -0.02686617064323777),
    *(0.11283791670945006, -0.37612638903183543, 0.12837916709551256),
)
# erfc(x) * exp(x**2) * (1 + 2 * x) in (x - 4) / (x + 4), up to x = 28
_SCALED = (
    *(-1.8206098680308682e-09, -1.3670989863347383e-08, -7.71541861441783e-09),
    *(1.1534943745754157e-07, 6.270727157198311e-08, -8.351619688696847e-07),
    *(3.0135049944875397e-07, 5.7178872846321855e-06, -1.1224789135154701e-05),
    *(-2.4403169244974074e-05, 0.000150622243948303, -0.00019925550755614952),
    *(-0.00075777334141333, 0.005031969755895426, -0.016197734059115006),
    *(0.03716751556249286, -0.06633036581152939, 0.09373283499679412),
    *(-0.10103906603635213, 0.06809705425473732, 0.01537965210262074),
    *(-0.1396211168405629, 1.2329951186255526),
)


def _near(x: Value) -> Value:
    return fma(x, polynomial(x * x, *_NEAR), x)


def _tail(x: Value) -> Value:
    """`erfc(|x|)`."""
    size = at_most(fabs(x), 28)
    factor = polynomial((size - 4) / (size + 4), *_SCALED) / fma(size, 2, 1)
    return exp(*exact_product(size, -size), factor)


def erf(x: Value) -> Value:
    return select(fabs(x) < 1, _near(x), copysign(1 - _tail(x), x))


def erfc(x: Value) -> Value:
    tail = _tail(x)
    return select(fabs(x) < 0.5, 1 - _near(x), select(x < 0, 2 - tail, tail))
