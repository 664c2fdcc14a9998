"""Generated code that asks whether the CPU it runs on has a target's instructions."""

from collections.abc import Sequence
from functools import reduce

from opslib._core.tensor_info import BOOL, INT32, INT64, UINT32
from . import session
from .control import Var, when
from .memory import Ptr
from .operating_system import ARM_FEATURES, ArmFeature
from .system import (
    add_attributes,
    call,
    call_c,
    constant_bytes,
    function,
    keep_to_baseline,
    return_word,
)
from .target import Target
from .values import Scalar, Vec, ir_type, scalar

_EAX, _EBX, _ECX, _EDX = range(4)
# Where CPUID reports each feature: the leaf and its subleaf, the register and the bit.
_CPUID_BITS = {
    (1, 0, _ECX): {
        "ssse3": 9,
        "fma": 12,
        "sse4.1": 19,
        "sse4.2": 20,
        "movbe": 22,
        "popcnt": 23,
        "avx": 28,
        "f16c": 29,
    },
    (7, 0, _EBX): {
        "bmi": 3,
        "avx2": 5,
        "bmi2": 8,
        "avx512f": 16,
        "avx512dq": 17,
        "avx512cd": 28,
        "avx512bw": 30,
        "avx512vl": 31,
    },
    (7, 0, _ECX): {"avx512vbmi": 1, "avx512vnni": 11},
    (7, 0, _EDX): {"amx-bf16": 22, "amx-tile": 24, "amx-int8": 25},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5},
    (0x8000_0001, 0, _ECX): {"lzcnt": 5},
}
# LLVM has no intrinsic for CPUID, and llvmlite can assemble only for the machine that it runs on.
# So this is the machine code of `void cpuid(leaf, subleaf, uint32_t registers[4])`.
_CPUID_FUNCTION = bytes.fromhex(
    "53 4989d0"  # push rbx; mov r8, rdx
    "89f8 89f1 0fa2"  # mov eax, edi; mov ecx, esi; cpuid
    "418900 41895804 41894808 4189500c"  # store eax, ebx, ecx and edx from r8 on
    "5b c3"  # pop rbx; ret
)
_OSXSAVE = 1 << 27
# The bits of XCR0 by which the operating system promises to save a feature's registers.
_REGISTER_STATES = {"avx": 0b110, "avx512f": 0b1110_0000, "amx-tile": 0b11 << 17}


def emit_cpu_checks(targets: Sequence[Target], triple: str) -> list[str]:
    """Defines a function for each target, which is safe to call on any CPU. Gives their names."""
    if targets[0].is_x86:
        with function("cpuid", 3):
            code = ", ".join(f"i8 {byte}" for byte in _CPUID_FUNCTION)
            add_attributes(f"prologue [{len(_CPUID_FUNCTION)} x i8] [{code}]")
    names = [f"supports_{target.name}" for target in targets]
    for name, target in zip(names, targets, strict=True):
        with function(name, 0, result=INT32):
            keep_to_baseline()
            return_word(_supports(target, triple).to(INT32))
    return names


def _supports(target: Target, triple: str) -> Scalar:
    if target.is_x86:
        return _x86_supports(target)
    has = _macos_has if "apple" in triple else _linux_has
    features = (has(ARM_FEATURES[name]) for name in target.features if name != "neon")
    return reduce(Vec.__and__, features, scalar(True, BOOL))


def _linux_has(feature: ArmFeature) -> Scalar:
    return _has_all(call_c("getauxval", feature.entry, result=INT64), 1 << feature.bit)


def _macos_has(feature: ArmFeature) -> Scalar:
    value, size = Ptr.on_stack(INT64, 1), Ptr.on_stack(INT64, 1)
    value[0], size[0] = 0, 8
    call_c("sysctlbyname", constant_bytes(f"{feature.sysctl}\0".encode()), value, size, 0, 0)
    return value[0].ne(0)


def _x86_supports(target: Target) -> Scalar:
    places = {name: (place, n) for place, bits in _CPUID_BITS.items() for name, n in bits.items()}
    wanted: dict[tuple[int, int, int], int] = {}
    for place, bit in (places[feature] for feature in target.features):
        wanted[place] = wanted.get(place, 0) | 1 << bit

    def is_reported(leaf: int, subleaf: int, register: int) -> Scalar:
        # A CPU answers for a leaf beyond its last one with the values of another leaf.
        exists = _cpuid(leaf & 0x8000_0000, 0)[_EAX] >= leaf
        return exists & _has_all(_cpuid(leaf, subleaf)[register], wanted[leaf, subleaf, register])

    result = Var(reduce(Vec.__and__, (is_reported(*place) for place in wanted)))
    if states := sum(_REGISTER_STATES.get(feature, 0) for feature in target.features):
        result.value &= _has_all(_cpuid(1, 0)[_ECX], _OSXSAVE)
        with when(result.value):
            saved = session.call("llvm.x86.xgetbv", ir_type(INT64), scalar(0, INT32).ir)
            result.value = _has_all(Vec(saved, INT64), states)
    return result.value


def _has_all(word: Scalar, bits: int) -> Scalar:
    return (word & bits).eq(bits)


def _cpuid(leaf: int, subleaf: int) -> list[Scalar]:
    registers = Ptr.on_stack(UINT32, 4)
    call("cpuid", leaf, subleaf, registers)
    return [registers[n].to(INT64) for n in range(4)]
