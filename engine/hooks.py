"""Every way in which we reach into torch, ExecuTorch and coremltools: patched names, and keys in `node.meta`.

A patch is made only through `patch` or `patched`, which refuse a name that is not listed here. Private names that we
only read are in `torch_internals.py`, and in the `internals.py` of each backend.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

# Keys in node.meta. ExecuTorch copies them from the tagged program into each delegate's own.
# ExecuTorch's key for the delegate that takes the node.
DELEGATION_TAG = "delegation_tag"
# ExecuTorch's key for a mutable buffer whose initial value is stored in the file.
INITIALIZED_BUFFER = "et_init_buffer"
# On an op: the `convert:` expressions that build it in MIL.
CONVERSION = "coreml_rules_conversion"
# On a delegate's first op: the object that converts the whole delegate.
DELEGATE = "coreml_rules_delegate"
# On a weight: its name in the whole program.
WEIGHT = "coreml_rules_weight"
# On a method's output: the most bytes that the whole file may have.
MAX_SIZE = "coreml_rules_max_size"

# Keys in node.meta["custom"], the only part of the metadata that survives decomposition. Their values are strings.
# On an op: the findings that were made before it was decomposed, as JSON.
FINDINGS = "coreml_rules"
# On an op: the node of the user's graph that it came from.
ORIGIN = "coreml_rules_origin"
# On a buffer: one method writes it, and another uses it.
SHARED_BUFFER = "coreml_rules_shared"
# On an input: the smallest magnitude beyond float16's range that the example or a sample gives it.
LARGE_INPUT = "coreml_rules_large"
# On an integer input: the largest magnitude that they give it.
INTEGER_INPUT = "coreml_rules_integer"

PATCHES = {
    # These last for the rest of the process. Nodes without the keys above take the stock path.
    "InternalTorchIRNode.from_exir_node": "Gives a node with CONVERSION an op kind of our own.",
    "TorchOpsRegistry.get_func": "Finds our converter for that op kind. No op's name is registered.",
    "CoreMLBackend._convert_to_mlmodel": "Hands a delegate with DELEGATE to our conversion.",
    "PassPipelineManager.apply_pipeline": "Lets that conversion run the MIL passes.",
    "CoreMLBackend.preprocess": "Hides coremltools' output while a delegate with DELEGATE is converted and saved.",
    "CoreMLBackend.preprocess_multimethod": "Does the same while the delegates of several methods are joined.",
    "verifier._EXECUTORCH_SYM_OPS": "Lets ExecuTorch 1.5.1 accept the minimum and maximum of sizes.",
    "_program._generate_edge_program": "Lets ops outside Core ATen reach a RulesPartitioner, and no other.",
    "exported_program._remove_unnecessary_copy_op_pass": "Keeps a needed copy into a buffer, in our lowerings alone.",
    # These last for one call.
    "AbstractGraphPass.op_selector": "Makes a MIL pass skip individual ops.",
    "AbstractGraphPass.fp16_overflow": "Looks for constants beyond float16 without copying every weight.",
    "_converters_entry.gc": "Skips the full garbage collection after converting a small delegate.",
    "tqdm.__init__": "Turns off the progress bars that coremltools starts during our conversions.",
    "partition.CoreMLPartitioner": "Makes export_llm, which takes no partitioner, use ours.",
    "export_utils._materialize_cpp_cia_ops": "Scans torch's ops once, and not for each of many small programs.",
    "export_utils._collect_all_valid_cia_ops_for_namespace": "Lists a namespace's composite ops once, until it grows.",
    "exported_program._override_composite_implicit_decomp": "Caches the decomposition set-up across small programs.",
    # These last for one call of an exported decoder's method, and belong to transformers.
    "RotaryEmbedding.rope_type": "Fixes rotary frequencies that would change only past the context.",
    "Model.build_alibi_tensor": "Makes ALiBi's bias relative to each query, so that float16 holds it.",
    "Experts.forward": "Runs all experts of a mixture on a chunk, so that no weight is copied.",
    "Config._experts_implementation_internal": "Runs the published experts in their plain loop, on a long text.",
    "modeling.torch_chunk_gated_delta_rule": "Solves that recurrence in a few products, and keeps padding out of it.",
    # These are used only by tools/apple_op_tests.py.
    "MLModel.predict": "Runs coremltools' own op tests in our interpreter.",
    "MLModel.make_state": "Lets those tests use state without Core ML.",
    "testing_utils.compare_backend": "Compares their results, which coremltools does only on a Mac.",
}


def patch(owner: Any, name: str, value: Any) -> None:
    """Sets an attribute of `owner`. `name` is a key of PATCHES, and its last part names the attribute."""
    if name not in PATCHES:
        raise LookupError(f"{name} is not listed in engine/hooks.py")
    setattr(owner, name.rpartition(".")[2], value)


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Like `patch`, but undone on exit."""
    attribute = name.rpartition(".")[2]
    own = [vars(owner)[attribute]] if attribute in vars(owner) else []
    patch(owner, name, value)
    try:
        yield
    finally:
        if own:
            setattr(owner, attribute, own[0])
        else:
            delattr(owner, attribute)
