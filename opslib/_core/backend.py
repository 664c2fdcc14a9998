"""What every backend offers: configure and validate."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from opslib._errors import ConfigError, as_out_of_memory
from opslib._pickling import Pickled
from .dims import resolve_kernel
from .kernel import Kernel
from .operator import Infos, Operator, Request, Resolved

PlanT = TypeVar("PlanT")


@dataclass(frozen=True)
class Status(Pickled):
    """The answer of ``validate``: true with each slot's info, or false with the ``reason``."""

    reason: str = ""
    infos: Infos = field(default_factory=dict, compare=False)

    def __bool__(self) -> bool:
        return not self.reason

    def __repr__(self) -> str:
        return f"Status({self.reason!r})" if self.reason else "Status(ok)"


class Backend(ABC, Generic[PlanT]):
    """Every refusal comes from planning, which both methods share, so they cannot disagree."""

    def configure(self, op: Operator, /, **infos: Request) -> Kernel:
        """Builds the kernel that runs ``op`` on tensors with these infos, named by slot."""
        resolved = resolve_kernel(op, infos)
        with as_out_of_memory(f"the tables of {type(op).__name__}"):
            return self._compile(op, resolved, self._plan(op, resolved))

    def validate(self, op: Operator, /, **infos: Request) -> Status:
        """Whether `configure` would accept these arguments. Compiles nothing."""
        try:
            with as_out_of_memory(f"the tables of {type(op).__name__}"):
                self._plan(op, resolved := resolve_kernel(op, infos))
        except ConfigError as error:
            return Status(str(error))
        return Status(infos=dict(resolved))

    @abstractmethod
    def _plan(self, op: Operator, infos: Resolved) -> PlanT: ...

    @abstractmethod
    def _compile(self, op: Operator, infos: Resolved, plan: PlanT) -> Kernel: ...
