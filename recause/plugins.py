"""The names with which a method of your own is written."""

from pipeline.methods.method import LogRange, Method, Need
from pipeline.scoring.exploration import Exploration
from pipeline.scoring.request import Request
from pipeline.scoring.rules.linear import Dot, ItemScores, ItemToItem
from pipeline.training.batch import Batch, bpr
from pipeline.training.context import MAIN, Fit, FitContext
from pipeline.training.data import TrainingData
from pipeline.training.loop import train
from pipeline.training.model import PairModel, table
from pipeline.training.settings import MethodSettings, TrainingSettings

__all__ = [
    "MAIN",
    "Batch",
    "Dot",
    "Exploration",
    "Fit",
    "FitContext",
    "ItemScores",
    "ItemToItem",
    "LogRange",
    "Method",
    "MethodSettings",
    "Need",
    "PairModel",
    "Request",
    "TrainingData",
    "TrainingSettings",
    "bpr",
    "table",
    "train",
]
