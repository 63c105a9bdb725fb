"""The finding on a model whose weights are too large for a chip's Neural Engine. Imports no torch."""

from __future__ import annotations

from engine.graph.planning.records import MODEL_TOO_LARGE, Evidence, Finding
from engine.language.rules.chips import CHIPS, MODEL_SIZE, size_limit
from engine.reports.neural_engine.eligibility import Claim

_HELP = "Cut it into several models, as --max-delegate-size does, or compress its weights."


def size_claims(stored_bytes: int) -> list[Claim]:
    """Returns a claim for each limit that the model passes, on the chips that have that limit."""
    claims = []
    for limit in sorted(limit for limit in set(map(size_limit, CHIPS)) if stored_bytes > limit):
        reason = (
            f"the model has {stored_bytes / 1e6:,.0f} MB of weights, and more than about {limit / 1e6:,.0f} MB is "
            "reported not to reach the Neural Engine on such a device"
        )
        evidence = [Evidence("reported", source) for source in MODEL_SIZE.sources]
        chips = ",".join(f"!={chip}" for chip in CHIPS if size_limit(chip) != limit)
        claims.append(Claim(Finding(MODEL_TOO_LARGE, None, "not_ane", reason, _HELP, evidence), chips or None))
    return claims
