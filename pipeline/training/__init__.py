"""The one training loop, with its batches, samplers and optimiser. These are the names that a method needs."""

from pipeline.config.method_settings import MethodSettings, TrainingSettings, Width
from pipeline.training.batch import Batch, bpr, lookup
from pipeline.training.context import MAIN, Fit, FitContext
from pipeline.training.data import TrainingData
from pipeline.training.loop import train
from pipeline.training.model import Factor, FactorModel, Model, PairModel, table

__all__ = ["MAIN", "Fit", "FitContext", "MethodSettings", "TrainingData", "TrainingSettings", "Width", "train"]
__all__ += ["Batch", "Factor", "FactorModel", "Model", "PairModel", "bpr", "lookup", "table"]
