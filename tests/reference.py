"""The methods in float64, one rating at a time, sharing no code with the product."""

import math

import numpy as np

FORMATS = {"fp16": (10, -14, 65504.0), "bf16": (7, -126, 3.3895313892515355e38)}


def spacing(x, format):
    """The gap between a format's neighbours around x."""
    digits, lowest, _ = FORMATS[format[:4]]
    return 2.0 ** (np.maximum(np.frexp(np.maximum(np.abs(x), 1e-300))[1] - 1, lowest) - digits)


def spacings(rows, formats):
    """The same for rows that each have a format, as a bound on its rounding error."""
    gaps = np.zeros_like(rows)
    for n, (row, format) in enumerate(zip(rows, formats, strict=True)):
        if format == "int8":
            gaps[n] = np.abs(row).max() / 127
        elif format != "fp32":
            gaps[n] = spacing(row, format) * (1 if "sr" in format else 0.5)
    return gaps


def nearest(x, format):
    rounded = np.rint(x / spacing(x, format)) * spacing(x, format)
    return np.where(np.abs(rounded) > FORMATS[format[:4]][2], np.copysign(np.inf, x), rounded)


def plain(p, q, r, bias, reg):
    e = r - (p @ q + bias)
    return e, e * q - reg * p, e * p - reg * q


class LossScaled:
    def __init__(self, format, scale=1000.0):
        self.format, self.scale, self.overflows = format, scale, 0

    def __call__(self, p, q, r, bias, reg):
        def half(x):
            return nearest(x, self.format)

        x, y = half(p), half(q)
        e = half(r) - half(half(x * y).sum()) - bias
        big_e, big_reg = half(self.scale * e), half(self.scale * reg)
        with np.errstate(invalid="ignore"):
            g_p, g_q = half(big_e * y - half(big_reg * x)), half(big_e * x - half(big_reg * y))
        if not np.isfinite([g_p, g_q]).all():
            self.overflows += 1
            return e, e * q - reg * p, e * p - reg * q
        return e, g_p / self.scale, g_q / self.scale


def exponent(values, bits):
    terms = [(2 ** (bits - 1) - 0.5, abs(max(values))), (2 ** (bits - 1) + 0.5, abs(min(values)))]
    ratios = [room / extreme for room, extreme in terms if extreme]
    return math.floor(math.log2(min(ratios))) if ratios else 0


def quantise(x, s, bits=None):
    limit = 2 ** (bits - 1) if bits else np.inf
    return np.clip(np.floor(x * 2.0**s + 0.5), -limit, limit - 1) / 2.0**s


def fixed_point(bits):
    def step(p, q, r, bias, reg):
        e = r - quantise(p, exponent(p, bits), bits) @ quantise(q, exponent(q, bits), bits) - bias
        s = exponent([*p, *q, e, -reg], bits)
        x, y, error, minus_reg = (quantise(value, s, bits) for value in (p, q, e, -reg))
        return e, error * y + minus_reg * x, error * x + minus_reg * y

    return step


class AdaptiveQuantiser:
    def __init__(self, tolerance, check_scale, eager):
        self.tolerance, self.check_scale, self.eager = tolerance, check_scale, eager
        self.wait, self.range, self.steps_at_8 = 0, None, 0

    def fit(self, x):
        if self.wait <= 0 or self.eager:
            largest, size = np.abs(x).max(), np.abs(x).sum()

            def s(bits):
                return -math.ceil(math.log2(largest / (2 ** (bits - 1) - 1))) if largest else 0

            diff = math.log2(1 + abs(size - np.abs(quantise(x, s(8))).sum()) / size) if size else 0
            self.bits = 8 if diff <= self.tolerance else 16
            self.s = s(self.bits)
            before = largest if self.range is None else self.range
            self.range = 0.04 * largest + 0.96 * before
            divisor = max(100 * diff**2, abs(self.range - before))
            self.wait = (
                min(max(math.floor(self.check_scale / divisor - 2), 1), 1024) if divisor else 1024
            )
        self.wait -= 1
        self.steps_at_8 += self.bits == 8
        return lambda values: quantise(values, self.s, 8 if self.bits == 8 else None)


class Adaptive:
    def __init__(self, tolerance=0.0005, check_scale=0.1, eager=False):
        self.quantisers = [AdaptiveQuantiser(tolerance, check_scale, eager) for _ in range(3)]

    def __call__(self, p, q, r, bias, reg):
        user, item, backward = self.quantisers
        e = r - user.fit(p)(p) @ item.fit(q)(q) - bias
        x, y, error, minus_reg = map(backward.fit(np.array([*p, *q, e, reg])), (p, q, e, -reg))
        return e, error * y + minus_reg * x, error * x + minus_reg * y


def damping(share, lanes, steps, a):
    x, y = a * steps * (1 + (lanes - 1) * share), a * steps
    return (np.expm1(-x) / x) / (np.expm1(-y) / y)


def train(users, items, triples, lr, reg, arithmetic=plain, biases=True):
    """Serial SGD on rows with the bias last. Returns the new rows and each step's e, g_p, g_q.

    `lr` is one rate, or for each side its factors' and its biases'.
    """
    users, items, steps, sides = users.copy(), items.copy(), [], np.broadcast_to(lr, (2, 2))
    for user, item, rating in triples:
        p, q = users[user], items[item]
        e, g_p, g_q = arithmetic(p[:-1], q[:-1], rating, p[-1] + q[-1], reg)
        for row, gradient, rates in zip((p, q), (g_p, g_q), sides, strict=True):
            row += np.append(rates[0] * gradient, rates[1] * (e - reg * row[-1]) * biases)
        steps.append((e, g_p, g_q))
    return users, items, steps


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def ranking_gradients(users, items, pairs, negatives, temperature, loss):
    """One tile, on rows with Adagrad's sum last: its loss, and each (side, row, gradient) in turn.

    The gradients are the loss's times the temperature, to which Adagrad is indifferent.
    """
    j, total = unit(items[negatives, :-1]), 0.0
    of_users, of_items, g_j = [], [], np.zeros_like(j)
    for user, item, weight in pairs:
        u, i = unit(users[user, :-1]), unit(items[item, :-1])
        odds = np.exp((j @ u - u @ i) / temperature)
        if loss == "softmax":
            value, slopes = np.log1p(odds.sum()), odds / (1 + odds.sum())
        else:
            value, slopes = np.log1p(odds).mean(), odds / (1 + odds) / len(odds)
        total += weight * value
        of_users.append((0, user, weight * slopes @ (j - i)))
        of_items.append((1, item, -weight * slopes.sum() * u))
        g_j += weight * np.outer(slopes, u)
    return total, [*of_users, *of_items, *((1, n, g) for n, g in zip(negatives, g_j, strict=True))]


def adagrad(users, items, gradients, lr):
    """The new rows, and the gradients as they were applied: without their parts along the rows."""
    tables, applied = [users.copy(), items.copy()], []
    for side, index, g in gradients:
        row = tables[side][index]
        x = unit(row[:-1])
        g = g - (g @ x) * x
        row[-1] += g @ g
        row[:-1] = unit(x - lr * g / np.sqrt(row[-1] + 1e-6))
        applied.append((side, index, g))
    return tables, applied
