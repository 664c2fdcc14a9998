"""Chains: small steps that run one after another in a single launch, which saves the host's time.

A chain's kernel has a function, a *link*, for each distinct source among its steps. Equal layers
therefore share their code. Each launch gets a *script* that says which links to play, and on what.
Each work-group of a step is a *piece* there. See ``chain.cl`` for the script, and for who plays it.
"""

import re
from collections.abc import Sequence

from opslib._core.sizes import smallest
from ._devices import HOPPER_LOCAL_BYTES, Device
from ._plan import ClPlan, Step, definitions, text_of

# One work-group plays this many pieces of a step sooner than several could meet.
LONE_PIECES = 4
# Compiling takes more than twice as long for twice as many links.
_MOST_LINKS = 16
# The most buffers that a launch takes, and the most words of its script.
_MOST_BUFFERS, SCRIPT_WORDS = 64, 512
_OWN_LOCAL_BYTES = 8 * (_MOST_BUFFERS + SCRIPT_WORDS + 1)

_MACROS = re.compile(r"^#define (\w+)", re.MULTILINE)
_FUNCTIONS = re.compile(r"^(?:__attribute__\S+ )?(?:static|INLINED) [\w ]+ (\w+)\(", re.MULTILINE)
_TYPES = re.compile(r"^(?:typedef .*|}) (\w+);", re.MULTILINE)


def most_pieces(device: Device) -> int:
    """A larger step is quicker in a launch of its own."""
    return 2 * device.compute_units if device.has_tensor_cores else LONE_PIECES


def _may_join(step: Step, device: Device) -> bool:
    # A plain copy of any size may turn out to have nothing to do.
    is_small = smallest(step.groups) <= most_pieces(device) or step.only_moves
    room = HOPPER_LOCAL_BYTES if step.uses_wgmma else device.local_bytes
    fits = step.local_bytes + _OWN_LOCAL_BYTES <= room
    return (
        step.may_be_link and is_small and fits and (step.uses_wgmma or step.group <= device.group)
    )


def chains_in(plan: ClPlan) -> list[list[int]]:
    """The positions of each chain's steps."""
    chains: list[list[int]] = [[]]
    sources: set[str] = set()
    for position, step in enumerate(plan.steps if plan.device.is_gpu and not plan.jumps else ()):
        if position in plan.packing_steps:
            continue
        joins = _may_join(step, plan.device)
        if not joins or len(sources | {step.source}) > _MOST_LINKS:
            chains.append([])
            sources.clear()
        if joins:
            chains[-1].append(position)
            sources.add(step.source)
    return [chain for chain in chains if len(chain) > 1]


def links_of(steps: Sequence[Step]) -> dict[str, Step]:
    """A step for each distinct source, in the order of the links' numbers."""
    return {step.source: step for step in steps}


def buffers_for(steps: Sequence[Step]) -> int:
    """How many buffers the kernel takes. A launch gives null for those that it does not need."""
    buffers = {buffer for step in steps for buffer, _ in step.tensors}
    return min(len(buffers) + sum(len(step.constants) for step in steps), _MOST_BUFFERS)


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


def source_of(steps: Sequence[Step], device: Device) -> str:
    links, group, plays = [*links_of(steps).values()], group_of(steps), []
    for number, step in enumerate(links):
        count = len(step.tensors) + len(step.constants)
        tensors = "".join(f"TENSOR({n}), " for n in range(count))
        plays.append(
            f"PLAY({number}, {step.group}, link{number}(OWN_PARAMS, {tensors}PLAYED, room))"
        )
    buffers = [f"buffer{n}" for n in range(buffers_for(steps))]
    macros = {
        "GROUP": group,
        "ROOM_BYTES": max(16 * group, *(step.local_bytes for step in steps)),
        "SCRIPT_WORDS": SCRIPT_WORDS,
        "BUFFER_COUNT": len(buffers),
        "BUFFERS": ", ".join(f"__global char *{name}" for name in buffers),
        "KEEP_BUFFERS": " ".join(f"buffers[{n}] = {name};" for n, name in enumerate(buffers)),
        "PLAYS": " ".join(plays),
        "HAS_BULK_COPIES": int(device.has_wgmma),
    }
    functions = "".join(_as_link(step, number, group, device) for number, step in enumerate(links))
    before, drawing = (text_of(name) * device.has_tensor_cores for name in ("own_id", "drawing"))
    return before + functions + definitions(macros) + drawing + text_of("chain")
