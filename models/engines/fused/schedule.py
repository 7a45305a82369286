"""Which steps may run side by side, and which tensors may share memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from ssdserve.models.engines.fused.network import Step
from ssdserve.models.engines.fused.tensors import Tensor


@dataclass(frozen=True)
class Schedule:
    needs: list[set[int]]  # for each step, those whose results it reads
    lanes: list[int]  # for each step, its stream while the graph is captured; 0 is the trunk
    buffers: list[list[Tensor]]  # tensors that take turns in one buffer


def make_schedule(steps: Sequence[Step]) -> Schedule:
    writers = {tensor: index for index, step in enumerate(steps) for tensor in step.writes}
    needs = [{writers[tensor] for tensor in step.reads if tensor in writers} for step in steps]
    ancestors: list[set[int]] = []
    for direct in needs:
        ancestors.append(direct.union(*(ancestors[index] for index in direct)))
    return Schedule(needs, _lanes(ancestors), _buffers(steps, ancestors))


def _lanes(ancestors: list[set[int]]) -> list[int]:
    """A step joins a lane only if it must wait for that lane's last step anyway."""
    lanes: list[int] = []
    last_steps: dict[int, int] = {}
    for index, before in enumerate(ancestors):
        free = [lane for lane, last in last_steps.items() if last in before]
        lanes.append(max(free, key=last_steps.__getitem__, default=len(last_steps)))
        last_steps[lanes[-1]] = index
    return lanes


def _buffers(steps: Sequence[Step], ancestors: list[set[int]]) -> list[list[Tensor]]:
    """A buffer is free for a step once all that touch its last tensor are sure to have finished."""
    users: dict[Tensor, set[int]] = {}
    for index, step in enumerate(steps):
        for tensor in step.reads + step.writes:
            users.setdefault(tensor, set()).add(index)
    buffers: list[list[Tensor]] = []
    for step, before in zip(steps, ancestors, strict=True):
        for tensor in step.writes:
            free = next((buffer for buffer in buffers if users[buffer[-1]] <= before), None)
            if free is None:
                buffers.append([tensor])
            else:
                free.append(tensor)
    return buffers
