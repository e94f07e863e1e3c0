"""RITA 5.1's beacon score, restated in numpy, with its prevalence modifier."""

import numpy as np
import polars as pl

HOUR, DAY = 3600, 86_400
MIN_CONNECTION_COUNT = 4
PREVALENCE_MODIFIER = 0.15


def score_regularity(values: np.ndarray) -> float:
    """Return the mean of 1 - |Bowley skewness| and 1 - MAD / median."""
    lower, median, upper = np.percentile(values, [25, 50, 75])
    skewness = (lower + upper - 2 * median) / (upper - lower) if upper > lower else 0
    dispersion = np.median(np.abs(values - median)) / median if median else 0
    return (1 - abs(skewness) + max(0, 1 - dispersion)) / 2


def score_day(times: np.ndarray, sizes: np.ndarray) -> float:
    """Return the score of one pair's connections on one day: the mean of four parts."""
    histogram = np.bincount((times % DAY // HOUR).astype(int), minlength=24)
    flatness = max(0, 1 - histogram.std() / histogram.mean())
    occupied = histogram[histogram > 0]
    if len(occupied) >= 11:
        # The bimodal fit: the fraction of occupied hours at the two commonest levels.
        levels = np.unique(occupied // np.ceil(0.05 * occupied.max()), return_counts=True)[1]
        flatness = max(flatness, min(1, np.sort(levels)[-2:].sum() / (len(occupied) - 1)))
    longest_run = max(map(len, "".join("x" if count else " " for count in histogram).split()))
    duration = min(1, max(np.ptp(times) / DAY, longest_run / 12)) if len(occupied) >= 6 else 0
    return (score_regularity(np.diff(times)) + score_regularity(sizes) + flatness + duration) / 4


def score_pairs(outbound: pl.DataFrame) -> pl.DataFrame:
    """Return the `source`, `user_count` and best daily `score` of each source and peer."""
    days = (
        outbound.with_columns(user_count=pl.n_unique("source").over("peer"))
        .group_by("source", "peer", "user_count", day=pl.col("time") // DAY)
        .agg("time", "sent_bytes")
        .filter(pl.col("time").list.len() >= MIN_CONNECTION_COUNT)
    )
    scores = [
        score_day(times.to_numpy(), sizes.to_numpy())
        for times, sizes in zip(days["time"], days["sent_bytes"], strict=True)
    ]
    prevalence = pl.col("user_count") / outbound["source"].n_unique()
    modifier = (prevalence <= 0.02).cast(int) - (prevalence >= 0.5).cast(int)
    return (
        days.with_columns(score=pl.Series(scores) + PREVALENCE_MODIFIER * modifier)
        .group_by("source", "peer", "user_count")
        .agg(pl.max("score"))
    )
