"""The instruction sets that code is generated for, described as data."""

from dataclasses import dataclass, replace
from functools import cache

from llvmlite import binding as llvm

from opslib._core.arguments import choice, parse, refusal
from opslib._errors import DeviceError, listing
from .operating_system import arm_features, may_use_tiles


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    # The CPU model that LLVM schedules for. It implies no feature that is not listed below.
    model: str
    features: tuple[str, ...]
    vector_bytes: int
    registers: int
    # A stand-in has a foreign target's vector width, but no intrinsics, to pack constants here.
    is_stand_in: bool = False

    @property
    def lanes(self) -> int:
        """The 32-bit elements in one register."""
        return self.vector_bytes // 4

    @property
    def is_x86(self) -> bool:
        return self.architecture == "x86_64"

    @property
    def has_fma(self) -> bool:
        return not self.is_x86 or "fma" in self.features

    @property
    def has_half_conversion(self) -> bool:
        return not self.is_x86 or "f16c" in self.features

    @property
    def has_masks(self) -> bool:
        return "avx512bw" in self.features

    @property
    def has_byte_dot(self) -> bool:
        """Whether one instruction adds four byte products to each 32-bit lane."""
        return not {"avxvnni", "avx512vnni", "dotprod"}.isdisjoint(self.features)

    @property
    def has_bfloat_dot(self) -> bool:
        """Whether one instruction adds products of bfloat16 to float32 sums."""
        return not {"avx512bf16", "bf16"}.isdisjoint(self.features)

    @property
    def has_lane_factors(self) -> bool:
        """Whether a product can take a factor from one lane of a register, with no broadcast."""
        return not self.is_x86 and not self.is_stand_in

    @property
    def has_mmla(self) -> bool:
        """Whether one instruction multiplies two rows of int8 by two columns."""
        return "i8mm" in self.features

    @property
    def has_matrix_tiles(self) -> bool:
        return "amx-int8" in self.features

    @property
    def flags(self) -> str:
        """The features as LLVM takes them."""
        # LLVM would split vpdpwssd in two to shorten a chain, though tiles are bound by throughput.
        tuning = ("fast-dpwssd",) if self.is_x86 else ()
        return ",".join(f"+{feature}" for feature in self.features + tuning)

    def extended(self, name: str, *features: str) -> "Target":
        return replace(self, name=name, features=self.features + features)


_SSE4 = Target("sse4", "x86_64", "x86-64-v2", ("ssse3", "sse4.1", "sse4.2", "popcnt"), 16, 16)
_AVX2 = replace(
    _SSE4.extended("avx2", "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"),
    model="x86-64-v3",
    vector_bytes=32,
)
_AVX512 = replace(
    _AVX2.extended("avx512", "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
    model="x86-64-v4",
    vector_bytes=64,
    registers=32,
)
_VBMI = _AVX512.extended("avx512_vbmi", "avx512vnni", "avx512vbmi")
_BF16 = _VBMI.extended("avx512_bf16", "avx512bf16")
_NEON = Target("neon", "aarch64", "generic", ("neon",), 16, 32)

# From the weakest to the strongest.
TARGETS = {
    target.name: target
    for target in (
        _SSE4,
        _AVX2,
        _AVX2.extended("avx2_vnni", "avxvnni"),
        _AVX512,
        _AVX512.extended("avx512_vnni", "avx512vnni"),
        _VBMI,
        _BF16,
        _BF16.extended("amx", "amx-tile", "amx-int8", "amx-bf16"),
        _NEON,
        _NEON.extended("neon_dot", "dotprod"),
        _NEON.extended("neon_i8mm", "dotprod", "i8mm"),
        _NEON.extended("neon_bf16", "dotprod", "i8mm", "bf16"),
    )
}


def host_architecture() -> str:
    architecture: str = llvm.get_process_triple().split("-")[0]
    return "aarch64" if architecture == "arm64" else architecture


def host_features() -> dict[str, bool]:
    if host_architecture() == "aarch64":
        return {"neon": True, **arm_features()}
    return dict(llvm.get_host_cpu_features())


@cache
def host_targets() -> tuple[str, ...]:
    """The names of the targets that this machine can run, from the weakest to the strongest."""
    features = host_features()
    if features.get("amx-tile") and not may_use_tiles():
        del features["amx-tile"]
    return tuple(
        name
        for name, target in TARGETS.items()
        if target.architecture == host_architecture() and all(map(features.get, target.features))
    )


def host_target(name: object = None) -> Target:
    """The target of that name, or the strongest one, if this machine can run it."""
    if not host_targets():
        raise DeviceError("cpu.Backend: needs an x86-64 CPU with SSE4.2, or a 64-bit Arm CPU")
    if name is None:
        return TARGETS[host_targets()[-1]]
    chosen = parse("cpu.Backend", "target", choice(TARGETS), name)
    if chosen not in host_targets():
        expected = f"one that this CPU can run: {listing(host_targets())}"
        raise refusal("cpu.Backend", "target", expected, name)
    return TARGETS[chosen]


def baseline_target() -> Target:
    return TARGETS[host_targets()[0]]


def runnable_like(target: Target) -> Target:
    """A target that this machine can run, and whose code lays data out as ``target``'s does."""
    if target.name in host_targets():
        return target
    return replace(baseline_target(), vector_bytes=target.vector_bytes, is_stand_in=True)
