"""Runs a finished .pte, instruction by instruction."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from executorch.exir import schema

from engine.coreml import internals
from engine.coreml.packages import BACKEND, read_delegate, shared_data
from engine.errors import EngineError, first_line
from engine.numerics.eager import cloned
from engine.runtime.delegates import DeclaredResult, SavedDelegate
from engine.runtime.instructions import run_kernel
from engine.runtime.memory import SHARED_ARENA, Memory, arena, dtype_of, is_contiguous
from engine.runtime.runner import BufferValue, Runner
from engine.runtime.xnnpack import ForeignDelegate


class PteRunner(Runner):
    """As an app that loads every method first, and lets them share the arena that the file plans for that."""

    def __init__(self, data: bytes, name: str, modules: Mapping[str, Sequence[Any]] | None = None) -> None:
        """`modules` are each method's lowered Core ML modules, where the lowering that made the file is at hand."""
        import executorch.kernels.quantized  # noqa: F401 (the out variants that a file may call)

        try:
            if data[4:6] != b"ET":
                raise ValueError("it lacks ExecuTorch's mark")
            self.file = internals.deserialize_pte_binary(data)
        except Exception as error:
            raise EngineError(f"{name} is not a readable .pte file ({first_line(error, 120)})") from None
        self.plans = {plan.name: plan for plan in self.file.program.execution_plan}
        self.delegates = {
            method: {
                call.delegate_index: self._saved(plan, call, (modules or {}).get(method, ()))
                for call in _steps(plan, schema.DelegateCall)
                if plan.delegates[call.delegate_index].id == BACKEND
            }
            for method, plan in self.plans.items()
        }
        self._written = {method: _written_buffers(plan) for method, plan in self.plans.items()}
        self.restart()

    def declared_inputs(self, method: str) -> list[Any]:
        return [self.plans[method].values[index].val for index in self.plans[method].inputs]

    def keeps_bfloat16(self, method: str) -> bool:
        plan = self.plans[method]
        edge = {*plan.inputs, *plan.outputs}
        inside = (value.val for index, value in enumerate(plan.values) if index not in edge)
        return any(isinstance(value, schema.Tensor) and dtype_of(value) == torch.bfloat16 for value in inside)

    def _data(self, delegate: Any) -> bytes:
        return bytes(self.file.program.backend_delegate_data[delegate.processed.index].data)

    def _saved(self, plan: Any, call: Any, modules: Sequence[Any]) -> SavedDelegate:
        delegate = plan.delegates[call.delegate_index]
        data = self._data(delegate)
        try:
            saved = read_delegate(data, shared_data(self.file.named_data))
        except EngineError:
            raise
        except Exception as error:
            raise EngineError(
                f"a Core ML delegate of {plan.name} cannot be read back ({first_line(error, 120)})"
            ) from None
        results = [
            DeclaredResult(name, dtype_of(value), len(value.sizes), is_contiguous(value))
            if isinstance(value := plan.values[index].val, schema.Tensor)
            else DeclaredResult(name, None)
            for name, index in zip(saved.outputs, call.args[len(saved.inputs) :], strict=False)
        ]
        program = next((module.original_module for module in modules if module.processed_bytes == data), None)
        return SavedDelegate(saved, delegate.compile_specs, results, program)

    def _reset_buffers(self) -> None:
        sizes = {method: dict(enumerate(plan.non_const_buffer_sizes)) for method, plan in self.plans.items()}
        shared = {SHARED_ARENA: arena(max(own.get(SHARED_ARENA, 0) for own in sizes.values()))}
        self._memory = {
            method: Memory(self.file, plan, {number: arena(size) for number, size in sizes[method].items()} | shared)
            for method, plan in self.plans.items()
        }

    def _buffers(self, method: str) -> list[BufferValue]:
        memory = self._memory[method]
        names = {
            i: getattr(memory.declared[i].extra_tensor_info, "fully_qualified_name", None)
            for i in self._written[method]
        }
        return [BufferValue(name, memory[index].clone()) for index, name in names.items()]

    def _fed_inputs(self, method: str) -> Iterator[tuple[SavedDelegate, list[int | None]]]:
        positions = {index: position for position, index in enumerate(self.plans[method].inputs)}
        for call in _steps(self.plans[method], schema.DelegateCall):
            if delegate := self.delegates[method].get(call.delegate_index):
                yield delegate, [positions.get(index) for index in call.args]

    def _run(self, method: str, inputs: list[Any]) -> list[Any]:
        plan, memory = self.plans[method], self._memory[method]
        for index, value in zip(plan.inputs, inputs, strict=True):
            memory.write(index, value)
        steps, position = [instruction.instr_args for instruction in plan.chains[0].instructions], 0
        written = {step.args[0] for step in steps if _writes_in_place(plan, step)}
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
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
        # The memory of any other input has been used again by now.
        inputs[:] = [cloned(memory[i]) if i in written else given for i, given in zip(plan.inputs, inputs, strict=True)]
        return [cloned(memory[index]) for index in plan.outputs]

    def _call_delegate(self, method: str, call: Any) -> None:
        plan, memory = self.plans[method], self._memory[method]
        if coreml := self.delegates[method].get(call.delegate_index):
            count = len(coreml.saved.inputs)
            results = self.call_coreml(method, call.delegate_index, [memory[index] for index in call.args[:count]])
        else:
            own = plan.delegates[call.delegate_index]
            foreign = ForeignDelegate(own.id, self._data(own), own.compile_specs, self.file.named_data)
            count = len(call.args) - foreign.result_count()
            largest = [memory.largest(index) for index in call.args[count:]]
            results = foreign([memory[index] for index in call.args[:count]], largest)
        for index, result in zip(call.args[count:], results, strict=True):
            memory.write(index, result)


def _steps(plan: Any, kind: Any) -> list[Any]:
    return [step.instr_args for step in plan.chains[0].instructions if isinstance(step.instr_args, kind)]


def _writes_in_place(plan: Any, step: Any) -> bool:
    return isinstance(step, schema.KernelCall) and plan.operators[step.op_index].name.endswith("_")


def _written_buffers(plan: Any) -> list[int]:
    """What the method writes in place, and what it reads from the shared arena. One value for each address."""
    targets = {step.args[0] for step in _steps(plan, schema.KernelCall) if _writes_in_place(plan, step)}
    found: dict[Any, int] = {}
    for index, value in enumerate(each.val for each in plan.values):
        if isinstance(value, schema.Tensor) and index not in plan.inputs:
            place = value.allocation_info
            if index in targets or (place and place.memory_id == SHARED_ARENA):
                found.setdefault((place.memory_id, place.memory_offset) if place else index, index)
    return list(found.values())
