"""Runs a .pte in Python, instruction by instruction. This is our model of ExecuTorch's runtime."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations, zip_longest
from typing import Any

import torch
from executorch.exir import schema

from engine.backend.coreml.packages import read_from_pte
from engine.backend.coreml.pte_files import BACKEND, PteFile, instructions_of, reporting_damage
from engine.graph.evaluation.eager import cloned, repeatable
from engine.runtime.execution.delegates import DeclaredResult, SavedDelegate
from engine.runtime.execution.instructions import run_kernel
from engine.runtime.execution.memory import BUFFER_ARENA, Memory, arena, bytes_in_default_arena, dtype_of, is_contiguous
from engine.runtime.execution.runner import BufferValue, Runner
from engine.runtime.execution.standalone import DelegateData, standalone_program
from engine.runtime.execution.xnnpack import ForeignDelegate


class PteRunner(Runner):
    """Behaves like a loader that loads every method first, and gives all of them one arena for their buffers."""

    def __init__(
        self, file: PteFile, modules: Mapping[str, Sequence[Any]] | None = None, share_all_arenas: bool = False
    ) -> None:
        """modules: each method's lowered Core ML modules, if the lowering that made the file is available.
        share_all_arenas: as Python's `Runtime` does. `verify` leaves it off, so that no buffer is shared by accident.
        """
        import executorch.kernels.quantized  # noqa: F401 (the out variants that a file may call)

        self.file, self.plans, self._shares_all_arenas = file, file.plans, share_all_arenas
        self.delegates = {
            method: {
                call.delegate_index: self._saved(plan, call, (modules or {}).get(method, ()))
                for call in instructions_of(plan, schema.DelegateCall)
                if plan.delegates[call.delegate_index].id == BACKEND
            }
            for method, plan in self.plans.items()
        }
        with reporting_damage(file.name):
            self._written = {method: _written_buffers(plan) for method, plan in self.plans.items()}
            self.restart()

    def keeps_bfloat16(self, method: str) -> bool:
        plan = self.plans[method]
        edge = {*plan.inputs, *plan.outputs}
        inside = (value.val for index, value in enumerate(plan.values) if index not in edge)
        return any(isinstance(value, schema.Tensor) and dtype_of(value) == torch.bfloat16 for value in inside)

    def memory_faults(self) -> list[str]:
        used = {name: [bytes_in_default_arena(each.val) for each in plan.values] for name, plan in self.plans.items()}
        return [
            f"{other} overwrites a buffer of {method} in Python's Runtime, and in a C++ Module with "
            "share_memory_arenas; make the file with engine.to_executorch()"
            for method, other in permutations(self.plans, 2)
            if any(
                max(used[method][index].start, span.start) < min(used[method][index].stop, span.stop)
                for index in self._written[method]
                for span in used[other]
            )
        ]

    def standalone(self, method: str, index: int) -> bytes:
        """A program with one method of the same name, which only calls the Core ML delegate at this index."""
        plan, count = self.plans[method], len(self.delegates[method][index].saved.inputs)
        call = next(call for call in instructions_of(plan, schema.DelegateCall) if call.delegate_index == index)
        tensors = [self._memory[method].largest(value) for value in call.args]
        return standalone_program(
            DelegateData(*self._delegate_data(plan, index)), tensors[:count], tensors[count:], method
        )

    def _delegate_data(self, plan: Any, index: int) -> tuple[str, bytes, Sequence[Any], Any]:
        delegate = plan.delegates[index]
        return delegate.id, self.file.payload(delegate), delegate.compile_specs, self.file.parsed.named_data

    def _saved(self, plan: Any, call: Any, modules: Sequence[Any]) -> SavedDelegate:
        delegate = plan.delegates[call.delegate_index]
        data, saved = self.file.payload(delegate), read_from_pte(self.file, delegate)
        with reporting_damage(self.file.name):
            results = [
                DeclaredResult(name, dtype_of(value), len(value.sizes), is_contiguous(value))
                if isinstance(value := plan.values[index].val, schema.Tensor)
                else DeclaredResult(name, None)
                for name, index in zip(saved.outputs, call.args[len(saved.inputs) :], strict=False)
            ]
        program = next((module.original_module for module in modules if module.processed_bytes == data), None)
        return SavedDelegate(saved, delegate.compile_specs, results, program)

    def _reset_buffers(self) -> None:
        by_arena = zip_longest(*(plan.non_const_buffer_sizes for plan in self.plans.values()), fillvalue=0)
        shared = {
            n: arena(max(sizes)) for n, sizes in enumerate(by_arena) if self._shares_all_arenas or n == BUFFER_ARENA
        }
        self._memory = {}
        for method, plan in self.plans.items():
            own = {n: arena(size) for n, size in enumerate(plan.non_const_buffer_sizes) if n not in shared}
            self._memory[method] = Memory(self.file.parsed, plan, own | shared)

    def _buffers(self, method: str) -> list[BufferValue]:
        memory = self._memory[method]
        names = {
            i: getattr(memory.declared[i].extra_tensor_info, "fully_qualified_name", None)
            for i in self._written[method]
        }
        return [BufferValue(name, memory[index].clone()) for index, name in names.items()]

    def _fed_inputs(self, method: str) -> Iterator[tuple[SavedDelegate, list[int | None]]]:
        positions = {index: position for position, index in enumerate(self.plans[method].inputs)}
        for call in instructions_of(self.plans[method], schema.DelegateCall):
            if delegate := self.delegates[method].get(call.delegate_index):
                yield delegate, [positions.get(index) for index in call.args]

    def _run(self, method: str, inputs: list[Any]) -> list[Any]:
        plan, memory = self.plans[method], self._memory[method]
        for index, value in zip(plan.inputs, inputs, strict=True):
            memory.write(index, value)
        steps, position = instructions_of(plan), 0
        written = {step.args[0] for step in steps if _writes_in_place(plan, step)}
        with repeatable():
            while position < len(steps):
                step, position = steps[position], position + 1
                if isinstance(step, schema.KernelCall):
                    run_kernel(plan.operators[step.op_index], step.args, memory, self.note_cpu_call)
                elif isinstance(step, schema.DelegateCall):
                    self._call_delegate(method, step)
                elif isinstance(step, schema.MoveCall):
                    memory[step.move_to] = memory[step.move_from]
                elif (
                    isinstance(step, schema.JumpFalseCall) and not torch.as_tensor(memory[step.cond_value_index]).all()
                ):
                    position = step.destination_instruction
        # Only written inputs are read back, since the memory of the others has been reused by now.
        inputs[:] = [cloned(memory[i]) if i in written else given for i, given in zip(plan.inputs, inputs, strict=True)]
        return [cloned(memory[index]) for index in plan.outputs]

    def _call_delegate(self, method: str, call: Any) -> None:
        plan, memory = self.plans[method], self._memory[method]
        if coreml := self.delegates[method].get(call.delegate_index):
            count = len(coreml.saved.inputs)
            results = self.call_coreml(method, call.delegate_index, [memory[index] for index in call.args[:count]])
        else:
            foreign = ForeignDelegate(*self._delegate_data(plan, call.delegate_index))
            count = len(call.args) - foreign.result_count()
            largest = [memory.largest(index) for index in call.args[count:]]
            results = foreign([memory[index] for index in call.args[:count]], largest)
        for index, result in zip(call.args[count:], results, strict=True):
            memory.write(index, result)


def _writes_in_place(plan: Any, step: Any) -> bool:
    return isinstance(step, schema.KernelCall) and plan.operators[step.op_index].name.endswith("_")


def _written_buffers(plan: Any) -> list[int]:
    """The values that the method writes in place or has in the buffer arena, with one for each address."""
    targets = {step.args[0] for step in instructions_of(plan, schema.KernelCall) if _writes_in_place(plan, step)}
    calls = instructions_of(plan, schema.KernelCall | schema.DelegateCall)
    targets -= {call.args[-1] for call in calls if not _writes_in_place(plan, call)}  # These are temporaries.
    found: dict[Any, int] = {}
    for index, value in enumerate(each.val for each in plan.values):
        if isinstance(value, schema.Tensor) and index not in plan.inputs:
            place = value.allocation_info
            if index in targets or (place and place.memory_id == BUFFER_ARENA):
                found.setdefault((place.memory_id, place.memory_offset) if place else index, index)
    return list(found.values())
