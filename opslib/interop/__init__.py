"""Trained models from other frameworks, as opslib graphs."""

from ._bound import BoundModel, State
from ._loading import load
from ._model import Model

__all__ = ["BoundModel", "Model", "State", "load"]
