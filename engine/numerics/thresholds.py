"""Every number that decides whether a result is right, or a value too large for float16."""

from __future__ import annotations

from dataclasses import dataclass

# Signal to noise at float16, in dB. Below the first, `verify` fails and the plan warns.
MIN_SNR_DB = 30
# With quantized weights, on generated inputs, which may be unlike any that the weights were quantized for.
MIN_SNR_DB_GENERATED = 20
# Below the first, ops are kept in float32, until the results reach the second.
FIX_BELOW_DB, FIX_TARGET_DB = 35, 41
# They are also kept until ties change at most this share of a result, so that other inputs stay below TIE_SHARE.
FIX_TARGET_TIE_SHARE = 0.01
# `verify` names an op if the Neural Engine's sums cost a result more than the first, and leave less than the second.
SUMS_LOSS_DB, SUMS_NOTICED_DB = 4, 50
# A checks file allows this many times the noise of those sums.
SUMS_SLACK = 5


@dataclass(frozen=True)
class ErrorLimits:
    """The error allowed for an element, as a sum of fractions of several scales."""

    # A few steps of the number format: a share of the element, and an absolute amount for those near zero.
    storage: float
    storage_floor: float
    # A negligible error adds fractions of the element's signal, of the small values near it, and of 1.
    signal: float
    quiet: float
    unit: float
    # An error known to be rounding adds a fraction of the nearby values, and an absolute amount.
    rounding: float
    rounding_floor: float


LIMITS_16_BITS = ErrorLimits(2**-9, 2**-22, signal=0, quiet=1e-2, unit=2e-6, rounding=5e-2, rounding_floor=2e-5)
LIMITS_32_BITS = ErrorLimits(2**-20, 1e-7, signal=1e-4, quiet=4e-4, unit=1e-6, rounding=1e-4, rounding_floor=0)
BFLOAT16_STORAGE = 2**-6

# How many rounding errors each perturbed run moves a value by. Only bools and integers are given the strong ones.
GAINS = (4.0,) * 16
STRONG_GAINS = (16.0,) * 8
# A float may be this many times as far off as the perturbed runs. Tied indices can be far apart, so they get more.
FLOAT_SLACK, INDEX_SLACK = 1.25, 4
# A perturbed run this close to a result, as a fraction of the result's error, is on the same side of a tie.
SAME_SIDE_OF_TIE = 0.1
# At a tie, at least this share of the runs ends at the result or at the reference.
RUNS_AT_A_TIE = 1 / 3
# Ties may change this share of a result. This many flips are few, however much of it they change.
TIE_SHARE, FEW_FLIPS = 0.05, 2
# Two ops make the same choice only if their scores are within this share of each other.
SAME_SCORES = 0.1
# A result that is this much smaller than what perturbed float16 runs move it by is zero, up to float32's rounding.
CANCELLED_TO_ZERO = 2**-10
# After this many runs, a result is clearly wrong if this fraction of its elements exceeds twice the bound.
RUNS_BEFORE_GIVING_UP, CLEARLY_WRONG_SHARE = 4, 0.5

# Thresholds for diagnosis, in multiples of a negligible error. Rounding the weights stays below the first. A buffer
# that reaches the second is stale.
GROSS_ERROR, STALE_BUFFER_ERROR = 30.0, 50.0

# How many times larger than its measured peak a value may become. With less than the first, it stays in float32
# if it cannot be scaled. The second is what a scale leaves, and the third what it leaves where a norm absorbs it.
LEAST_HEADROOM, PROMISED_HEADROOM, WIDE_HEADROOM = 2, 8, 32
# A bound that comes through several layers, or the amplified probe, counts up to this many times the measured peak.
MOST_HEADROOM = 512
# An attenuated input, as a share of the example.
ATTENUATION = 0.003
# Headroom beyond the least is given up before a row's peak falls below the first. Beyond the promised, it is given up
# before the peak falls below the second, also on an attenuated input. Float16's subnormals begin at 2^-14.
LOWEST_LEVEL, COMFORTABLE_LEVEL = 2.0**-10, 2.0**-6
# A norm's epsilon shrinks with the square of a scale, and float16 rounds it coarsely. From this level on, that is lost
# in the variance.
LEVEL_ABOVE_EPSILON = 1.0
SMALLEST_SCALE = 2.0**-12
# With more than this share of a method's FLOPs kept in float32 to repair float16, the plan warns.
FLOAT32_SHARE = 0.1
# A delegate's products are scaled up if the Neural Engine's sums cost more than the first and leave less than the
# second. With fewer multiply-adds than the third it is hardly worth a switch of devices, and FIX_BELOW_DB applies.
SUMS_MENDED_LOSS_DB, SUMS_MENDED_BELOW_DB, LEAST_NEURAL_ENGINE_WORK = 2, 60, 500_000
# An op is scaled if its sums add more noise than the first, which is over twice float16's own, until it has the second.
NOISY_SUMS, CLEAN_SUMS = 2.0**-11, 2.0**-13
# One op with this much noise is reason enough, since the few inputs that are measured may hide what it costs on others.
VERY_NOISY_SUMS = 2.0**-8
# A sum or an operand that is scaled up keeps the first as its headroom at least, and needs no more than the second.
RAISED_HEADROOM, AMPLE_HEADROOM = 16, 128
# An average of this many values is scaled for weights that are spread evenly, whether or not the samples have such.
LONG_AVERAGE = 128
# A constant this far below zero is a mask value, as in attention, and does not count as a peak.
MASK_CONSTANT = -16384.0
# An input that holds only zeros and values below this is an additive mask.
MASK_INPUT = -1e3

# For validating a rewrite: the multiple of criterion.py, and in how many directions its inputs are moved at most.
REWRITE_MULTIPLE, REWRITE_DIRECTIONS = 32, 8
# A step of a result is taken at this size or above, since a formula such as exp(x) - 1 rounds at the size of its terms.
FINEST_STEP_AT = 2.0**-3
# Only a constant near float32's limit leads to a value above this.
FLOAT32_MASK = 1e30
# The validation of a rewrite tries inputs around the values of a constant of at most this size.
SMALL_CONSTANT_ELEMENTS = 16

# A constant with fewer elements is neither compressed nor listed as a weight.
SMALLEST_WEIGHT = 2048
# `verify` warns of a compression below this signal to noise, or above this KL divergence in nats a token.
LARGE_LOSS_DB, LARGE_LOSS_KL = 20, 0.1
# An activation within this share of its tensor's peak of the middle between two steps may round to either.
STEP_TIE = 2.0**-9
