"""Elementary functions of float32 and float64 values, good to a few units in the last place.

LLVM's own would call libm once for each lane. These use only arithmetic, comparisons and bit
operations, have no branches, and do not count on a fused multiply-add.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.language.module import F32, F64, DType
from tilewright.language.values import (
    Number,
    Value,
    fma,
    intrinsic,
    maximum,
    minimum,
    select,
    unify,
)

# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06
_ERFC_CENTRE = 3


class _Format(NamedTuple):
    """A floating-point type, and the polynomials that reach its precision."""

    word: DType
    fraction_bits: int
    bias: int
    exp_degree: int  # the degree of the Taylor polynomial for exp
    log_terms: int  # the number of terms of the series for atanh, after the first
    # Nearly minimax polynomials, lowest power first.
    exp: Sequence[float]  # of (exp(x) - 1) / x, for x within log(2) / 2 of 0
    erf: Sequence[float]  # of erf(x) / x in x * x, for x up to 1
    erfc: Sequence[float]  # of (x + 3) exp(x * x) erfc(x) in (x - 3) / (x + 3), until erfc is 0

    @property
    def lift(self) -> int:
        """A power of two that makes a normal number of any that does not round to zero."""
        return self.fraction_bits + 2


# fmt: off
_FORMATS = {
    F32: _Format(
        np.dtype(np.uint32), fraction_bits=23, bias=127, exp_degree=7, log_terms=5,
        exp=(0.999999708, 0.499991496, 0.166676362, 0.0418979293, 0.00829031497),
        erf=(
            1.12837917, -0.376126267, 0.112835947, -0.026854212, 0.00518908742, -0.000801686429,
            7.87587506e-05,
        ),
        erfc=(
            1.07400691, -0.88339447, 0.590228481, -0.310466335, 0.119526904, -0.0268387951,
            -0.00121794866, 0.00308217092, -0.00049362845, -0.000331862821,
        ),
    ),
    F64: _Format(
        np.dtype(np.uint64), fraction_bits=52, bias=1023, exp_degree=13, log_terms=11,
        exp=(
            1.0, 0.5000000000000006, 0.1666666666666667, 0.04166666666657314, 0.008333333333326141,
            0.0013888888932488599, 0.00019841269874800493, 2.4801504346997686e-05,
            2.7557255425746435e-06, 2.7626357241447223e-07, 2.510520637395701e-08,
        ),
        erf=(
            1.1283791670955126, -0.3761263890318375, 0.11283791670954879, -0.026866170645076792,
            0.0052239776248180145, -0.000854832698083379, 0.0001205533111164271,
            -1.4925595266831182e-05, 1.6461000484121368e-06, -1.6350312701054695e-07,
            1.4659775274047436e-08, -1.1372848856791674e-09, 5.957176147748911e-11,
        ),
        erfc=(
            1.0740069070883398, -0.8833944531698822, 0.5902283571040834, -0.3104672619007076,
            0.11952776128820793, -0.0268272346202972, -0.0012124166447237397,
            0.0030340619426476403, -0.000548309523208722, -0.000276777385409292,
            0.00010756056294457399, 3.0395933600042993e-05, -1.746752460495402e-05,
            -4.742312628919742e-06, 2.7593436512725854e-06, 9.850187404535528e-07,
            -4.011149500675881e-07, -2.1584134251948163e-07, 4.2575172945714996e-08,
            3.711758008722039e-08, -1.3625838478763073e-09, -2.9899720844114534e-09,
        ),
    ),
}
# fmt: on


def clamp(x: Value, low: float | Value, high: float | Value) -> Value:
    """x limited to [low, high]. NaN stays NaN."""
    return minimum(maximum(x, low), high)


def quotient(x: Value, reciprocal: Number) -> Value:
    """x // n for an integer from 0 to 2**50, given 1 / n in float64. Vectors have no division."""
    return ((x.cast(F64) + 0.5) * reciprocal).cast(x.dtype)


def sqrt(x: Value) -> Value:
    return intrinsic("sqrt", x)


def exp(x: Value, low: Value | None = None) -> Value:
    """e ** (x + low), where `low` holds what was lost in rounding x."""
    excess, first, second = _exp_parts(x, low)
    return fma(excess, first, first) * second


def exp_to_one(x: Value, lift: int = 0) -> Value:
    """e ** x * 2 ** lift, with fewer steps than `exp`, for the weights that a softmax sums.

    A result below the normal numbers may be 0, and x must not be so large that one overflows.
    """
    x = maximum(x, -(_FORMATS[x.dtype].bias + lift) * math.log(2))
    n, power = _nearest_power(x, 1, lift)
    return _times_exp(power, fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x)), 1)


def exp_of_negative(x: Value) -> Value:
    """e ** x for x <= 0, with fewer steps than `exp`."""
    lift = _FORMATS[x.dtype].lift
    return exp_to_one(x, lift) * 2.0**-lift


def expm1(x: Value) -> Value:
    """e ** x - 1 for x <= 0, without the cancellation near zero."""
    excess, first, second = _exp_parts(maximum(x, -40))  # below this, the result rounds to -1
    scale = first * second
    return fma(excess, scale, scale - 1)


def log(x: Value) -> Value:
    exponent, f = _log_parts(x)
    s = f / (f + 2)
    square = s * s
    series = square * _polynomial(square, _atanh_series(x))
    small = fma(s, series - f, exponent * _LN2_LOW)  # since 2 s = f - s f
    return _with_log_limits(x, fma(exponent, _LN2_HIGH, f + small))


def log1p(x: Value) -> Value:
    """log(1 + x) for finite x > -1, without the loss near zero."""
    total = x + 1
    return log(total) + (x - (total - 1)) / total


def power(x: Value, y: Value) -> Value:
    """x ** y, with the special cases of C's pow."""
    x, y = unify(x, y)
    high, low = _extended_log(abs(x))
    product, error = _two_product(high, y)
    is_in_range = abs(product) < _FORMATS[x.dtype].bias
    size = exp(product, select(is_in_range, fma(low, y, error), 0))
    size = select(abs(x).equals(1) | y.equals(0), 1, size)
    is_integer = is_whole(y)
    signed = select(is_integer & ~is_whole(y * 0.5), intrinsic("copysign", size, x), size)
    return select((x < 0) & (x > -math.inf) & ~is_integer, math.nan, signed)


def tanh(x: Value) -> Value:
    excess = expm1(abs(x) * -2)
    return intrinsic("copysign", excess / (excess + 2), x)


def erf(x: Value) -> Value:
    near = x * _polynomial(x * x, _FORMATS[x.dtype].erf)
    return select(abs(x) < 1, near, intrinsic("copysign", 1 - _erfc(abs(x), 1, 1), x))


def gaussian(x: Value, rate: float) -> Value:
    """e ** (-rate * x * x), for a rate of 1 or 1/2."""
    return _lifted_gaussian(_to_erfc_end(abs(x), rate), rate) * 2.0 ** -_FORMATS[x.dtype].lift


def normal_cdf(x: Value) -> Value:
    """(1 + erf(x / sqrt(2))) / 2, which keeps its precision far into the lower tail."""
    tail = _erfc(abs(x), 0.5, 0.5)
    return select(x < 0, tail, 1 - tail)


def _polynomial(x: Value, coefficients: Sequence[Number]) -> Value:
    total = unify(x, coefficients[-1])[1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _nearest_power(x: Value, rate: float, lift: int) -> tuple[Value, Value]:
    """The n for which 2 ** n is nearest to e ** (rate * x), and 2 ** (n + lift)."""
    form = _FORMATS[x.dtype]
    # Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
    rounder = 1.5 * 2**form.fraction_bits + form.bias + lift
    rounded = fma(x, rate / math.log(2), rounder)
    return rounded - rounder, (rounded.bitcast(form.word) << form.fraction_bits).bitcast(x.dtype)


def _times_exp(power: Value, x: Value, rate: float) -> Value:
    """power * e ** (rate * x), for an exponent within log(2) / 2 of 0."""
    terms = [term * rate ** (i + 1) for i, term in enumerate(_FORMATS[x.dtype].exp)]
    # Taking the terms in pairs shortens the chain, on which a short row has to wait.
    pairs = [_polynomial(x, terms[i : i + 2]) for i in range(0, len(terms), 2)]
    return fma(_polynomial(x * x, pairs), x * power, power)


def _exp_parts(x: Value, low: Value | None = None) -> tuple[Value, Value, Value]:
    """e ** x as (1 + excess) * first * second.

    The last two are powers of two. One alone could not span both the denormals and overflow.
    """
    form = _FORMATS[x.dtype]
    end = (form.bias + form.fraction_bits + 2) * math.log(2)
    x = clamp(x, -end, end)
    # Adding this rounds to an integer, and leaves it in the low bits with both exponents' biases.
    rounder = 1.5 * 2**form.fraction_bits + 2 * form.bias
    rounded = fma(x, 1 / math.log(2), rounder)
    n = rounded - rounder
    rest = fma(n, -_LN2_HIGH, x)
    rest = fma(n, -_LN2_LOW, rest) if low is None else rest + fma(n, -_LN2_LOW, low)
    series = [1 / math.factorial(i) for i in range(2, form.exp_degree + 1)]
    excess = fma(rest * rest, _polynomial(rest, series), rest)
    both = rounded.bitcast(form.word)
    half = both >> 1
    first, second = ((bits << form.fraction_bits).bitcast(x.dtype) for bits in (half, both - half))
    return excess, first, second


def _log_parts(x: Value) -> tuple[Value, Value]:
    """A positive x as 2 ** exponent * (1 + f), where 1 + f is within a factor of sqrt(2) of 1."""
    form = _FORMATS[x.dtype]
    unit = 1 << form.fraction_bits

    def bits_of(number: float) -> int:
        return int(np.array(number, x.dtype).view(form.word))

    is_denormal = x < 2.0 ** (1 - form.bias)
    least = bits_of(math.sqrt(0.5))
    bits = select(is_denormal, x * unit, x).bitcast(form.word) + (bits_of(1) - least)
    fraction = ((bits & (unit - 1)) + least).bitcast(x.dtype)
    # Few targets convert 64-bit integers, so the exponent is planted in a float's low bits.
    exponent = ((bits >> form.fraction_bits) | bits_of(unit)).bitcast(x.dtype) - (unit + form.bias)
    return select(is_denormal, exponent - form.fraction_bits, exponent), fraction - 1


def _atanh_series(x: Value) -> list[float]:
    """log(1 + f) = 2 s + s**3 * (this polynomial in s * s), where s = f / (2 + f)."""
    return [2 / (2 * i + 3) for i in range(_FORMATS[x.dtype].log_terms)]


def _with_log_limits(x: Value, logarithm: Value) -> Value:
    outside = select(x < 0, math.nan, select(x.equals(0), -math.inf, x))
    return select((x > 0) & (x < math.inf), logarithm, outside)


def _extended_log(x: Value) -> tuple[Value, Value]:
    """log(x) as a sum of two floats, with the ten or so more bits that a large power magnifies."""
    exponent, f = _log_parts(x)
    divisor, divisor_low = _two_sum(*unify(2, f))
    s = f / divisor
    product, product_low = _two_product(s, divisor)
    s_low = (f - product - product_low - s * divisor_low) / divisor

    square, square_low = _two_product(s, s)
    cube, cube_low = _two_product(square, s)
    two_thirds = float(x.dtype.type(2 / 3))
    term, low = _two_product(*unify(cube, two_thirds))
    above, below = two_thirds.as_integer_ratio()
    low = fma(cube, (2 * below - 3 * above) / (3 * below), low)
    low = fma(fma(square_low, s, cube_low), two_thirds, low)
    low = fma(s_low, _polynomial(square, (2, 2, 2)), low)
    low = fma(cube * square, _polynomial(square, _atanh_series(x)[1:]), low)

    high, first_loss = _two_sum(s + s, term)
    high, second_loss = _two_sum(exponent * _LN2_HIGH, high)
    high, low = _two_sum(high, fma(exponent, _LN2_LOW, low + first_loss + second_loss))
    return _with_log_limits(x, high), low


def _two_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    """The rounded sum of two floats, and its rounding error."""
    total = larger + smaller
    return total, smaller - (total - larger)


def _upper_half(x: Value) -> Value:
    """x with so few bits that the product of two such numbers is exact."""
    form = _FORMATS[x.dtype]
    return (x.bitcast(form.word) & -1 << (form.fraction_bits // 2 + 1)).bitcast(x.dtype)


def _two_product(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded product of two floats, and its rounding error. The factors' halves are exact."""
    a_high, b_high = _upper_half(a), _upper_half(b)
    a_low, b_low, product = a - a_high, b - b_high, a * b
    loss = fma(a_high, b_high, -product)
    return product, fma(a_low, b_low, fma(a_low, b_high, fma(a_high, b_low, loss)))


def is_whole(x: Value) -> Value:
    """Whether a float is an integer. That is true of infinity, and false of NaN."""
    size, unit = abs(x), 1 << _FORMATS[x.dtype].fraction_bits
    return (size >= unit) | (size + unit - unit).equals(size)


def _to_erfc_end(x: Value, rate: float) -> Value:
    """x, or if that is less, the point at which the lifted Gaussian's power of two is 0."""
    form = _FORMATS[x.dtype]
    return minimum(x, math.sqrt((form.bias + form.lift) * math.log(2) / rate))


def _lifted_gaussian(x: Value, rate: float) -> Value:
    """e ** (-rate * x * x), times 2 ** lift. The square of x's upper half is exact."""
    form = _FORMATS[x.dtype]
    n, power = _nearest_power(x * x, -rate, form.lift)
    high = _upper_half(x)
    rest = fma(n, _LN2_HIGH / rate, high * high) + fma(x - high, x + high, n * (_LN2_LOW / rate))
    return _times_exp(power, rest, -rate)


def _erfc(x: Value, rate: float, factor: float) -> Value:
    """factor * erfc(sqrt(rate) * x), for x >= 0 and a rate of 1 or 1/2."""
    form, x, centre = _FORMATS[x.dtype], _to_erfc_end(x, rate), _ERFC_CENTRE / math.sqrt(rate)
    inverse, scale = 1 / (x + centre), factor / math.sqrt(rate) * 2.0**-form.lift
    scaled = inverse * _polynomial((x - centre) * inverse, [term * scale for term in form.erfc])
    return _lifted_gaussian(x, rate) * scaled
