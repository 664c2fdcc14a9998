"""Chains: small steps that run one after another in a single launch, which saves the host's time.

Each step becomes a function, and each of its work-groups a *piece*. See ``chain.cl`` for who plays
those. A chain takes each step's number of pieces as an argument, and so can run any part of itself.
"""

import re
from collections.abc import Sequence
from itertools import accumulate

from opslib._core.sizes import smallest
from ._devices import Device
from ._plan import ClPlan, Step, definitions, text_of

# One work-group plays this many pieces of a step sooner than several could meet.
LONE_PIECES = 4
# Compiling takes more than twice as long for twice as many steps.
_MOST_LINKS = 20

_MACROS = re.compile(r"^#define (\w+)", re.MULTILINE)
_FUNCTIONS = re.compile(r"^(?:__attribute__\S+ )?(?:static|INLINED) [\w ]+ (\w+)\(", re.MULTILINE)
_TYPES = re.compile(r"^(?:typedef .*|}) (\w+);", re.MULTILINE)


def most_pieces(device: Device) -> int:
    """A larger step is quicker in a launch of its own."""
    return 2 * device.compute_units if device.has_tensor_cores else LONE_PIECES


def pairs_of(step: Step) -> int:
    """Its arguments in a chain, in pairs of a buffer and a number."""
    return 1 + len(step.tensors) + len(step.constants)


def _may_join(step: Step, device: Device) -> bool:
    # A plain copy of any size may turn out to have nothing to do.
    is_small = smallest(step.groups) <= most_pieces(device) or step.only_moves
    # The chain needs a word of local memory for itself.
    fits = step.uses_wgmma or (step.local_bytes < device.local_bytes and step.group <= device.group)
    return step.may_be_link and is_small and fits


def _has_room(steps: Sequence[Step], step: Step, device: Device) -> bool:
    """A product that comes again starts a new chain, so that equal layers share one program."""
    recurs = step.local_bytes > 0 and any(x.source == step.source for x in steps)
    argument_bytes = 16 * (3 + sum(map(pairs_of, (*steps, step))))
    return len(steps) < _MOST_LINKS and argument_bytes <= device.argument_bytes and not recurs


def chains_in(plan: ClPlan) -> list[list[int]]:
    """The positions of each chain's steps. A bounds check is read back, so it ends its chain."""
    chains: list[list[int]] = [[]]
    for position, step in enumerate(plan.steps if plan.device.is_gpu and not plan.jumps else ()):
        if position in plan.packing_steps:
            continue
        joins = _may_join(step, plan.device)
        if not (joins and _has_room([plan.steps[n] for n in chains[-1]], step, plan.device)):
            chains.append([])
        chains[-1] += [position] * joins
        chains += [[]] * (position in plan.checks)
    return [chain for chain in chains if len(chain) > 1]


def group_of(steps: Sequence[Step]) -> int:
    return max(step.group for step in steps)


def _as_link(step: Step, number: int, group: int, device: Device) -> str:
    """The step's source, with names of its own and with no macro left defined after it."""
    names = sorted({*_FUNCTIONS.findall(step.source), *_TYPES.findall(step.source), "Params"})
    inlined = "__attribute__((always_inline))" * device.has_tensor_cores
    macros = {name: f"{name}_of_link{number}" for name in names} | {
        "IS_LINK": "",
        "KERNEL": f"static {inlined} void link{number}"
        "(PARAMS, TENSORS, size_t played, __local void *room)",
        "LOCAL_ARRAY(type, name, count)": "__local type *name = room",
        "get_group_id(axis)": "played",
        "get_global_id(axis)": "(played * GROUP + get_local_id(0))",
    }
    # Some names are functions on one device and macros on another, and C forbids redefining those.
    own = _MACROS.sub(lambda x: f"#undef {x[1]}\n" * (x[1] in names) + x[0], step.source)
    # Only on NVIDIA's GPUs do the steps' groups differ in size.
    source = text_of("narrow_link") * (step.group < group) + definitions(macros) + own
    return source + "".join(f"#undef {name}\n" for name in sorted({*_MACROS.findall(source)}))


def params_of(steps: Sequence[Step]) -> list[bytes]:
    """Each step's part of the buffer that has the params of a whole chain."""
    return [step.params + bytes(-len(step.params) % 8) for step in steps]


def source_of(steps: Sequence[Step], device: Device) -> str:
    """It takes its counters, two shared buffers, and each step's params, count and other arguments.

    The count has the step's pieces in its low half, and in its high half those to wait for. Each
    buffer that is given costs the host time, even if it is given again. So null stands for the
    shared one: that of all params, or that of all temporaries.
    """
    parameters = [f"__global char *{x}, ulong {x}_number" for x in ("params", "temporaries")]
    plays, group, starts = [], group_of(steps), [0, *accumulate(map(len, params_of(steps)))]
    for number, step in enumerate(steps):
        pairs = [(f"buffer{number}_{n}", f"number{number}_{n}") for n in range(pairs_of(step))]
        parameters += [f"__global char *{buffer}, ulong {count}" for buffer, count in pairs]
        (params, count), *tensors = pairs
        arguments = f"GIVEN_OR({params}, params + {starts[number]})"
        arguments += "".join(f", GIVEN_OR({buffer}, temporaries), {at}" for buffer, at in tensors)
        plays.append(f"PLAY({count}, {step.group}, link{number}({arguments}, piece - first, room))")
    macros = {
        "GROUP": group,
        "ROOM_BYTES": max(16 * group, *(step.local_bytes for step in steps)),
        "PARAMETERS": ", ".join(parameters),
        "PLAYS": " ".join(plays),
    }
    links = "".join(_as_link(step, number, group, device) for number, step in enumerate(steps))
    drawing = text_of("drawing") * device.has_tensor_cores
    return links + definitions(macros) + drawing + text_of("chain")
