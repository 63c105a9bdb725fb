"""Puts RulesPartitioner into the lowerings that ExecuTorch's own tools set up: recipes and export_llm."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from executorch.backends.apple.coreml import partition

from engine import hooks
from engine.driver.pipeline.partitioner import RulesPartitioner
from engine.errors import EngineError
from engine.language.rules.loader import Rules

_STOCK = partition.CoreMLPartitioner
_KEYWORDS = (
    "skip_ops_for_coreml_delegation",
    "take_over_mutable_buffer",
    "lower_full_graph",
    "take_over_constant_data",
)


def with_rules(recipe: Any, rules: Rules = None, **options: Any) -> Any:
    """A copy of an `executorch.export` recipe, with a RulesPartitioner in place of each CoreMLPartitioner.

    options: keywords of RulesPartitioner, which override those that the recipe gave.
    """
    given = getattr(getattr(recipe, "lowering_recipe", None), "partitioners", None) or []
    chains = given if isinstance(given, dict) else {"": given}
    if not any(isinstance(each, _STOCK) for chain in chains.values() for each in chain):
        raise EngineError("with_rules takes an ExportRecipe that lowers to Core ML, and this has no CoreMLPartitioner")

    def swapped(stock: Any) -> Any:
        if not isinstance(stock, _STOCK):
            return stock
        keywords = {name: getattr(stock, name) for name in _KEYWORDS}
        return RulesPartitioner(rules, **keywords | {"compile_specs": stock.delegation_spec.compile_specs} | options)

    ours = {method: [swapped(each) for each in chain] for method, chain in chains.items()}
    recipe = copy.copy(recipe)
    recipe.lowering_recipe = copy.copy(recipe.lowering_recipe)
    recipe.lowering_recipe.partitioners = ours if isinstance(given, dict) else ours[""]
    return recipe


def export_llm(config: Any, rules: Rules = None, **options: Any) -> list[Any]:
    """Runs ExecuTorch's LLM export on an LlmConfig with the rules, which writes the file. Returns the plans."""
    from executorch.examples.models.llama.export_llama_lib import export_llama  # It has extra dependencies.

    if not config.backend.coreml.enabled:
        raise EngineError("export_llm needs backend.coreml.enabled in its config")
    with _in_place_of_stock(rules, options) as made:
        export_llama(config)
    if not made:
        raise EngineError(
            "this release of ExecuTorch's export_llm made its partitioner where the rules cannot reach it"
        )
    return [plan for partitioner in made for plan in partitioner.plans]


@contextlib.contextmanager
def _in_place_of_stock(rules: Rules, options: dict[str, Any]) -> Iterator[list[RulesPartitioner]]:
    """export_llm takes no partitioner, but imports the class at the moment that it makes one."""
    made: list[RulesPartitioner] = []

    def make(**keywords: Any) -> RulesPartitioner:
        made.append(RulesPartitioner(rules, **keywords | options))
        return made[-1]

    with hooks.patched(partition, "partition.CoreMLPartitioner", make):
        yield made
