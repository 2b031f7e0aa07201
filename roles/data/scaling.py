"""One scaling for all sites, from the submitter's data: coarse, or through the privacy gate."""

import numpy as np

from fedjury.protocol.tensors import Array
from fedjury.roles.data.census import Census, fine, too_few

LIMIT = 10.0
"""Scaled values are clipped to this many spreads from the center."""
GROSS = 20
"""An outlier lies this many times the usual range beyond it."""
SIZES = 4.0 ** np.arange(-14, 23)
MISSING, ZERO, FIRST_SIZE = range(3)
BINS = FIRST_SIZE + len(SIZES)
_CODES = [-1, *(s * d * (10**n // 9) for s in (1, -1) for d in (7, 8, 9) for n in range(1, 8))]
CODES = np.array([*_CODES, *(s * (10**n - 0.1) for s in (1, -1) for n in range(1, 5))], np.float32)
"""What people write for an unknown value: -1, 99, -888, 999.9 and so on."""

Scaling = tuple[Array, Array]
"""Centers and spreads."""


def codes(values: Array) -> list[float]:
    """Those values that stand so far from all others that they must mean "unknown"."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    usual = np.isin(distinct.astype(np.float32), CODES)
    suspect = usual.copy()
    suspect[:1] |= (counts[:1] >= 3) & (len(distinct) > 5)
    suspect[-1:] |= (counts[-1:] >= 3) & (len(distinct) > 5)
    if len(distinct[~usual]) < 2:
        return []
    rest, plain = distinct[~suspect], distinct[~usual]
    span = np.ptp(plain)
    gap = np.maximum(plain[0] - distinct, distinct - plain[-1])
    far = usual & (gap > span * (2 if len(plain) > 4 else 10))
    far |= usual & (counts >= 3) & (gap > max(3, span * (0.5 if len(plain) > 4 else 1.5)))
    if len(rest) > 4:
        far |= usual & (distinct < 0) & (plain[0] >= 0) & (gap > 1)
        far |= np.maximum(rest[0] - distinct, distinct - rest[-1]) > 5 * np.ptp(rest)
    found = distinct[far]  # A job cannot hold an integer of any size.
    return [int(c) if c % 1 == 0 and abs(c) < 2**63 else float(f"{c:.7g}") for c in found]


def exact(values: Array, trim: bool = True) -> Scaling:
    """By column. A spread is a power of two, and a center a multiple of half of it."""
    values = values.astype(np.float64)
    known = (~np.isnan(values)).sum(0)
    if trim:
        # One 99999 must not flatten its column. But a sparse one has nothing but its rare values.
        ranked, tail = np.sort(values, 0), np.where(known >= 10, 1 + known // 50, 0)
        low, high = (ranked[at, np.arange(len(known))] for at in (tail, known - 1 - tail))
        room = np.where(high > low, GROSS * (high - low), np.inf)
        gross = (values < low - room) | (values > high + room)
        values = np.where(gross, np.clip(values, low, high), values)
    span = np.fmax.reduce(values) - np.fmin.reduce(values)
    mean = np.nansum(values, 0) / np.maximum(known, 1)
    deviation = np.sqrt(np.nansum(np.square(values - mean), 0) / np.maximum(known, 1))
    # A column that is constant here may vary elsewhere, and its mean is an example's value.
    wide = np.where(span > 0, np.fmax(deviation, span / LIMIT), np.maximum(np.abs(mean), 1))
    spread = 2.0 ** np.ceil(np.log2(wide))
    return np.rint(2 * mean / spread) * spread / 2 + 0.0, spread


def bins(values: Array) -> Array:
    """For a histogram that suits numbers of any size."""
    with np.errstate(divide="ignore", invalid="ignore"):
        sizes = np.clip(np.rint(np.log2(np.abs(values) / SIZES[0]) / 2), 0, len(SIZES) - 1)
    special = [np.isnan(values), values == 0]
    return np.select(special, [MISSING, ZERO], FIRST_SIZE + sizes).astype(int)


def magnitudes(counts: Array, noise: float, size: float) -> Array:
    """Each column's usual size, from noisy histograms. Raises PermanentError if they cannot tell.

    This is empirical Bayes: where many columns are alike, each is known from the others.
    """
    held = np.clip(size - counts[:, MISSING] - counts[:, ZERO], noise, max(size, noise))[:, None]
    places = np.arange(0, len(SIZES), 0.25)
    shapes = np.exp(-0.5 * np.square((np.arange(len(SIZES)) - places[:, None]) / 0.55))
    shapes /= shapes.sum(1, keepdims=True)
    fit = held * (counts[:, FIRST_SIZE:BINS] @ shapes.T) - held**2 * np.square(shapes).sum(1) / 2
    fit = np.exp((fit - fit.max(1, keepdims=True)) / noise**2)
    apart, one = np.abs(places - places[:, None]), -np.log2(SIZES[0]) / 2
    prior = usual = np.exp(-0.5 * np.square((places - one - 1) / 4)) / 20
    for _ in range(100):
        belief = fit * prior
        belief /= belief.sum(1, keepdims=True)
        prior = belief.sum(0) - belief + usual  # From the others: none may confirm its own noise.
    near = belief @ (apart <= 1.25)
    # A column of few values but zero is most likely one of 0 and 1, unless all others are alike.
    sparse = (held[:, 0] < min(6 * noise, size / 2)) & (near.max(1) < 0.999)
    sparse &= counts[:, MISSING] + counts[:, ZERO] > 3 * noise
    if (1 - near.max(1))[~sparse].sum() > 0.5 + len(counts) / 200:
        raise too_few("the scale of each input")
    belief *= apart[near.argmax(1)] <= 1.25
    found = belief @ places / belief.sum(1)
    alike = (~sparse).sum() > 20 and np.ptp(np.quantile(found[~sparse], (0.1, 0.9))) < 1.5
    found[sparse] = np.median(found[~sparse]) if alike else one
    return np.asarray(SIZES[0] * 4**found)


def narrowed(census: Census, values: Array, known: Array, start: Scaling, rounds: int) -> Scaling:
    """Close in on each column's mean and deviation, given how many patients have a value.

    `values` are by patient, column and repeat. Each becomes a point on a circle, at an angle of its
    distance from the center in spreads. The points' mean then tells the center by its direction
    and the deviation by its length, and no outlier can move it far.
    """
    (center, spread), size = start, known.max()
    for _ in range(rounds):
        angles = np.clip((values - center[:, None]) / spread[:, None], -np.pi, np.pi)
        points = np.nan_to_num(np.stack([np.cos(angles), np.sin(angles)], -1)).mean(2)
        sums, noise = census.sums(points, 0.15 / max(3, rounds), 1.3 * fine(size))
        means, error = sums / known[:, None], noise / known
        # James and Stein: what differs among the columns by no more than noise is noise.
        chance = np.mean(error**2) * max(0, len(means) - 3) / len(means)
        keep = np.maximum(0, 1 - chance / np.maximum(means.var(0), 1e-12))
        means = means.mean(0) + keep * (means - means.mean(0))
        length, sure = np.hypot(*means.T), error < 0.5 + (keep.max() < 0.5)
        turn = np.arctan2(means[:, 1], means[:, 0]) * np.minimum(1, length / 0.3)
        length = np.clip(length, 0.2, 1 - np.minimum(0.4, error * keep.max() ** 0.5 + 0.01))
        # Points beyond half a circle pile up at its end: the spread is too small.
        factor = np.where(means[:, 0] < -0.3, 6, np.sqrt(-2 * np.log(length)))
        center, spread = center + sure * spread * turn, spread * np.where(sure, factor, 1)
    return center, spread


def rounded(center: Array, spread: Array) -> Scaling:
    """To a few digits, and as wide as `exact` is on average."""
    unit = 10.0 ** (np.floor(np.log10(spread)) - 1)
    short = np.vectorize(lambda value: float(f"{value:.10g}") + 0.0, otypes=[float])
    return short(np.rint(center / unit) * unit), short(np.rint(1.4 * spread / unit) * unit)


def noisy(census: Census, values: Array, size: float, counts: Array, noise: float) -> Scaling:
    """By column, given the noisy histograms of their `bins`. Raises PermanentError."""
    start = magnitudes(counts, noise, size)
    missing = np.where(counts[:, MISSING] > 2.5 * noise, counts[:, MISSING], 0)
    known, rounds = np.maximum(size - missing, 1), 5 if size > 180 * len(start) ** 0.5 else 3
    center, spread = narrowed(census, values[..., None], known, (0 * start, start), rounds)
    # Where most values are zero, the circle closes in on those and loses the rest.
    return rounded(center, np.maximum(spread, 0.4 * start * (counts[:, ZERO] > 3 * noise)))


def of_arrays(census: Census, x: Array, size: float, vectors: bool) -> Scaling:
    """`x` has a row of values for each example. Only `vectors` get a scaling for each of them."""
    if not census.gate:
        return exact(x) if vectors else exact(x.reshape(-1, 1), trim=False)
    if not vectors or x.shape[1] >= 48:
        one = x[np.arange(len(x)), census.random.integers(x.shape[1], size=len(x))]
        counts, noise = census.counts(bins(one[:, None]), BINS, 0.03, fine(size) / 2)
        # A long vector whose values are all of a size, such as pixels, is best scaled as one.
        alike = np.convolve(counts[0, FIRST_SIZE:], np.ones(4)).max() + counts[0, :FIRST_SIZE].sum()
        if not vectors or alike > 0.85 * size:
            start, known = magnitudes(counts, noise, size), np.array([size])
            center, spread = narrowed(census, x[:, None], known, (0 * start, start), 3)
            if vectors:
                rows = np.nan_to_num(np.clip((x - center) / (1.5 * spread), -1, 1))
                sums, noise = census.sums(rows, 0.05, fine(size))
                keep = max(0, 1 - noise**2 / np.mean(np.square(sums)))
                center = center + 1.5 * spread * keep * sums / size
            return rounded(center, np.broadcast_to(spread, center.shape))
    return noisy(census, x, size, *census.counts(bins(x), BINS, 0.08, fine(size)))


def of_pixels(census: Census, x: Array, size: float) -> Scaling:
    """`x` has a row of values from 0 to 255 for each example."""
    if not census.gate:
        return exact(x.reshape(-1, 1), trim=False)
    start = np.array([127.5]), np.array([80.0])
    return rounded(*narrowed(census, x[:, None], np.array([size]), start, 2))
