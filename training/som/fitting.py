"""Trains a SOM by one of three methods, adds its second level and labels its units.

The default method is dynamic subset selection (DSS) by Wetmore, Zincir-Heywood and Heywood. It
samples a block of exemplars, then subsets of that block, with probabilities that grow with age
(time since last selected) and difficulty (distance to the best-matching unit).
"""

from collections.abc import Callable
from typing import Literal

lazy import numpy as np
lazy from numpy.typing import NDArray

lazy from picket.training.core.tiles import Float32Array, Int32Array
lazy from picket.training.data.table import Labels
lazy from picket.training.som.codebook import Codebook, Points
lazy from picket.training.som.model import CHILD_SIDE, UNLABELLED, SelfOrganisingMap
lazy from picket.training.som.trainer import BLOCK_SIZE, Exemplars, SomTrainer

SomTrainingMethod = Literal["dss", "random", "standard"]
"""Dynamic subset selection, uniform random sampling, or full epochs over all exemplars."""
FractionCallback = Callable[[float], None]
"""Receives the completed fraction of the work, 0 to 1."""

MIN_EXEMPLARS_PER_UNIT = 2
MAX_SPLIT_FRACTION = 0.25
"""The largest fraction of the top grid's units that get a second-level grid."""
MAX_TRACE_STEPS = 200
TOPOGRAPHIC_SAMPLE_SIZE = 2000

# Dynamic subset selection.
BLOCK_DIFFICULTY_WEIGHT, EXEMPLAR_DIFFICULTY_WEIGHT = 0.9, 0.7
"""The probability of selecting by difficulty instead of by age."""
DIFFICULTY_SMOOTHING = 0.5
"""The weight of the latest distance in an exemplar's difficulty; alpha in Wetmore et al."""
SUBSETS_PER_BLOCK = 2
MAX_SUBSET_SIZE = 125
TEMPERATURE_SMOOTHING = 0.07
"""The weight of the latest block's normalised difficulty in the temperature."""
COOLING_RATE = 0.01
"""Subtracted from the normalised difficulty for each presentation per unit. Difficulty levels off
above 0 on most data, so the temperature would otherwise never reach 0."""
FINE_TUNE_PRESENTATIONS_PER_UNIT = 160
INITIAL_SAMPLE_SIZE, MIN_INITIAL_SAMPLES_PER_BLOCK = 1000, 16

# Fixed schedules.
RANDOM_PRESENTATIONS_PER_UNIT = 180
MIN_EPOCH_PRESENTATIONS_PER_UNIT = 100
MAX_EPOCHS = 30
CONVERGENCE_TOLERANCE = 0.01
"""Training stops after an epoch that reduces the quantisation error by less than this fraction."""
ORDERING_FRACTION = 0.25
"""The fraction of the schedule before fine-tuning."""
MIN_BATCH_COUNT = 12


def train_grid(
    exemplars: Exemplars,
    side: int,
    method: SomTrainingMethod,
    rng: np.random.Generator,
    report_fraction: FractionCallback = lambda fraction: None,
) -> SomTrainer:
    """Train one grid of `side * side` units, or a smaller one if there are too few exemplars."""
    max_side = np.sqrt(len(exemplars) / MIN_EXEMPLARS_PER_UNIT)
    trainer = SomTrainer(exemplars, int(np.clip(max_side, min(side, CHILD_SIDE), side)), rng)
    if method == "dss":
        _train_dynamic_subsets(trainer, report_fraction)
    elif method == "random":
        presentation_count = RANDOM_PRESENTATIONS_PER_UNIT * trainer.unit_count
        train_random_sample(trainer, presentation_count, report_fraction)
    else:
        _train_full_epochs(trainer, report_fraction)
    return trainer


def build_two_level_map(
    trainer: SomTrainer,
    labels: Labels,
    method: SomTrainingMethod,
    report_fraction: FractionCallback = lambda fraction: None,
) -> SelfOrganisingMap:
    """Split the worst-fitting units of a trained grid into second-level grids, and label all units.

    `labels` has one class per exemplar. Each labelled unit is moved to the centroid of the nearest
    exemplars of its class.
    """
    exemplars, top_prototypes = trainer.exemplars, trainer.grid.prototypes
    units, distances = exemplars.find_nearest_units(top_prototypes)
    top_hits = _count_hits(units, labels, trainer.unit_count)
    squared_errors = np.bincount(units, distances**2, trainer.unit_count).astype(float)
    split_units = _select_split_units(top_hits, squared_errors)

    grid_prototypes, grid_hits = [top_prototypes], [top_hits]
    for index, unit in enumerate(split_units):
        members = np.flatnonzero(units == unit)
        child = train_grid(exemplars.select_rows(members), CHILD_SIDE, method, trainer.rng)
        grid_prototypes.append(child.grid.prototypes)
        child_units, _ = child.exemplars.find_nearest_units(grid_prototypes[-1])
        grid_hits.append(_count_hits(child_units, labels.take_rows(members), child.unit_count))
        report_fraction(index / len(split_units))

    prototypes, hit_counts = np.concatenate(grid_prototypes), np.concatenate(grid_hits)
    unit_labels = _label_units(hit_counts, split_units)
    for code in np.unique(unit_labels[unit_labels != UNLABELLED]):
        class_exemplars, mask = exemplars.select_rows(labels.codes == code), unit_labels == code
        prototypes[mask] = class_exemplars.compute_centroids(prototypes[mask])
    trace_steps = np.unique(np.linspace(0, len(trainer.trace) - 1, MAX_TRACE_STEPS).astype(int))
    sample = exemplars.sample_points(TOPOGRAPHIC_SAMPLE_SIZE, trainer.rng)
    return SelfOrganisingMap(
        weighted_encoder=exemplars.weighted_encoder,
        side=trainer.grid.side,
        prototypes=prototypes,
        split_units=split_units,
        hit_counts=hit_counts,
        labels=unit_labels,
        quantisation_error=float(distances.mean(dtype=np.float64)),
        topographic_error=compute_topographic_error(top_prototypes, trainer.grid.side, sample),
        trace=np.array(trainer.trace)[trace_steps],
    )


def compute_topographic_error(prototypes: Points, side: int, points: Points) -> float:
    """Return the fraction of points whose two nearest units are not adjacent, even diagonally."""
    weights = prototypes.astype(np.float64)
    # Squared distances minus each point's squared norm, which does not affect their order.
    relative_distances = np.square(weights).sum(axis=1) - 2 * points @ weights.T
    nearest_pairs = np.argpartition(relative_distances, 1, axis=1)[:, :2]
    grid_distances = np.abs(np.diff(np.divmod(nearest_pairs, side))).max(axis=0)
    return float(np.mean(grid_distances > 1))


def _count_hits(units: Int32Array, labels: Labels, unit_count: int) -> NDArray[np.int64]:
    """Return the number of exemplars per unit and class, of shape (units, classes)."""
    class_count = len(labels.names)
    counts = np.bincount(units * class_count + labels.codes, minlength=unit_count * class_count)
    return counts.reshape(unit_count, class_count)


def _select_split_units(
    hit_counts: NDArray[np.int64], squared_errors: NDArray[np.float64]
) -> Int32Array:
    """Return the units with the largest fractions of the squared error and minority-class hits."""
    totals = hit_counts.sum(axis=1)
    minority_counts = totals - hit_counts.max(axis=1)
    priorities = squared_errors / (squared_errors.sum() or 1)
    priorities += minority_counts / (minority_counts.sum() or 1)
    priorities[totals < MIN_EXEMPLARS_PER_UNIT * CHILD_SIDE**2] = 0
    candidates = np.argsort(-priorities, stable=True)[: int(MAX_SPLIT_FRACTION * len(totals))]
    return np.sort(candidates[priorities[candidates] > 1 / len(totals)]).astype(np.int32)


def _label_units(hit_counts: NDArray[np.int64], split_units: Int32Array) -> Int32Array:
    """Return each unit's majority class, or UNLABELLED if it is split or has no hits."""
    votes = hit_counts.copy()
    votes[split_units] = 0
    labels = np.where(votes.any(axis=1), votes.argmax(axis=1), UNLABELLED).astype(np.int32)
    # The novelty score needs a normal unit, even if normal rows are a minority in every unit.
    if 0 not in labels:
        labels[votes[:, 0].argmax()] = 0
    return labels


def _train_dynamic_subsets(trainer: SomTrainer, report_fraction: FractionCallback) -> None:
    """Train with a temperature derived from block difficulty until it is 0, then fine-tune."""
    block_difficulties, max_difficulty = _estimate_difficulties(trainer)
    min_difficulty = float(block_difficulties.mean())
    difficulty_range = max_difficulty - min_difficulty
    selector = DynamicSubsetSelector(trainer, block_difficulties)
    temperature = 1.0 if difficulty_range > 0 else 0.0
    while temperature > 0:
        block_difficulty = selector.train_next_block(temperature)
        normalised_difficulty = min((block_difficulty - min_difficulty) / difficulty_range, 1.0)
        cooling = COOLING_RATE * trainer.grid.presentation_count / trainer.unit_count
        temperature += TEMPERATURE_SMOOTHING * (normalised_difficulty - cooling - temperature)
        report_fraction(0.0)
    presentation_count = FINE_TUNE_PRESENTATIONS_PER_UNIT * trainer.unit_count
    block_count = presentation_count // (SUBSETS_PER_BLOCK * selector.subset_size)
    for fraction in np.linspace(0, 1, block_count).tolist():
        selector.train_next_block(-fraction)
        report_fraction(fraction)


class DynamicSubsetSelector:
    """Tracks the age and difficulty of every block and exemplar, and trains on samples of them."""

    def __init__(self, trainer: SomTrainer, block_difficulties: Float32Array) -> None:
        self.trainer = trainer
        self.blocks = list(trainer.exemplars.iter_blocks())
        self.subset_size = min(MAX_SUBSET_SIZE, 2 * trainer.unit_count)
        self.block_ages = np.ones(len(self.blocks), np.float32)
        self.block_difficulties = block_difficulties
        self.ages = np.ones(len(trainer.exemplars), np.float32)
        self.difficulties = np.zeros(len(trainer.exemplars), np.float32)

    def train_next_block(self, temperature: float) -> float:
        """Select a block, train on subsets of it, and return its updated difficulty."""
        rng = self.trainer.rng
        (block_index,) = sample_by_difficulty_and_age(
            self.block_difficulties, self.block_ages, BLOCK_DIFFICULTY_WEIGHT, 1, rng
        )
        block = self.blocks[block_index]
        ages, difficulties = self.ages[block], self.difficulties[block]
        for _ in range(SUBSETS_PER_BLOCK):
            subset = sample_by_difficulty_and_age(
                difficulties, ages, EXEMPLAR_DIFFICULTY_WEIGHT, self.subset_size, rng
            )
            distances = self.trainer.train_batch(subset + block.start, temperature)
            if not difficulties.any():
                # A block's first subset is a uniform sample, so its mean estimates all exemplars.
                difficulties[:] = distances.mean()
            difficulties[subset] = (
                DIFFICULTY_SMOOTHING * distances + (1 - DIFFICULTY_SMOOTHING) * difficulties[subset]
            )
            ages += 1
            ages[subset] = 1
        self.block_ages += 1
        self.block_ages[block_index] = 1
        self.block_difficulties[block_index] = difficulties.mean()
        return float(self.block_difficulties[block_index])


def sample_by_difficulty_and_age(
    difficulties: Float32Array,
    ages: Float32Array,
    difficulty_weight: float,
    count: int,
    rng: np.random.Generator,
) -> NDArray[np.intp]:
    """Draw `count` indices with replacement.

    A draw is proportional to difficulty with probability `difficulty_weight`, and otherwise to age.
    """
    probabilities = ages * ((1 - difficulty_weight) / ages.sum())
    if total_difficulty := difficulties.sum():
        probabilities += difficulties * (difficulty_weight / total_difficulty)
    cumulative = np.cumsum(probabilities, dtype=np.float64)
    indices: NDArray[np.intp] = np.searchsorted(cumulative, rng.random(count) * cumulative[-1])
    return indices


def _estimate_difficulties(trainer: SomTrainer) -> tuple[Float32Array, float]:
    """Return each block's mean distance to the initial grid, and the mean distance to the centroid.

    The first estimates the minimum difficulty: the initial prototypes are exemplars, and fit about
    as well as trained ones. The second estimates the maximum, because a wide neighbourhood
    contracts the grid to the centroid of all rows.
    """
    exemplars = trainer.exemplars
    starts = np.array([block.start for block in exemplars.iter_blocks()])
    ends = np.append(starts[1:], len(exemplars))
    count = max(MIN_INITIAL_SAMPLES_PER_BLOCK, INITIAL_SAMPLE_SIZE // len(starts))
    sample = exemplars.read_points(trainer.rng.integers(starts, ends, (count, len(starts))).ravel())
    _, unit_distances = Codebook(trainer.grid.prototypes).find_nearest_units(sample)
    _, centroid_distances = Codebook(sample.mean(axis=0, keepdims=True)).find_nearest_units(sample)
    return unit_distances.reshape(count, -1).mean(axis=0), float(centroid_distances.mean())


def train_random_sample(
    trainer: SomTrainer, presentation_count: int, report_fraction: FractionCallback
) -> None:
    """Present `presentation_count` exemplars drawn uniformly at random, on the fixed schedule."""
    indices = trainer.rng.integers(len(trainer.exemplars), size=presentation_count)
    _run_schedule(trainer, indices, (1.0, 0.0, -1.0), report_fraction)


def _train_full_epochs(trainer: SomTrainer, report_fraction: FractionCallback) -> None:
    """Run the fixed schedule for one epoch, then further epochs at its final rate and radius."""
    exemplar_count = len(trainer.exemplars)
    epoch_length = max(exemplar_count, MIN_EPOCH_PRESENTATIONS_PER_UNIT * trainer.unit_count)
    temperatures, error = (1.0, 0.0, -1.0), np.inf

    def report_epochs(_: float) -> None:
        epoch_count = trainer.grid.presentation_count / epoch_length
        report_fraction(epoch_count / (epoch_count + 1))

    for _ in range(MAX_EPOCHS):
        indices = trainer.rng.permutation(epoch_length) % exemplar_count
        previous_error, error = error, _run_schedule(trainer, indices, temperatures, report_epochs)
        if error >= previous_error * (1 - CONVERGENCE_TOLERANCE):
            break
        temperatures = (-1.0, -1.0, -1.0)


def _run_schedule(
    trainer: SomTrainer,
    indices: NDArray[np.intp],
    temperatures: tuple[float, float, float],
    report_fraction: FractionCallback,
) -> float:
    """Present the exemplars at `indices` in batches, and return their mean distance.

    `temperatures` holds the values at the start, at `ORDERING_FRACTION` and at the end.
    """
    batches = np.array_split(indices, max(MIN_BATCH_COUNT, len(indices) // BLOCK_SIZE))
    total_distance = 0.0
    for batch, fraction in zip(batches, np.linspace(0, 1, len(batches)), strict=True):
        temperature = float(np.interp(fraction, (0, ORDERING_FRACTION, 1), temperatures))
        total_distance += float(trainer.train_batch(batch, temperature).sum())
        report_fraction(float(fraction))
    return total_distance / len(indices)
