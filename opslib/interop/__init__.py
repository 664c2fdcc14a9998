"""Trained models from other frameworks, as opslib graphs."""

from ._loading import load
from ._model import BoundModel, Model

__all__ = ["BoundModel", "Model", "load"]
