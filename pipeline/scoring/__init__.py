"""Frozen scorers and the one ranker. Copied into each registered model, so it imports only itself."""

# Loading finds a scoring rule by its name, so every rule has to be imported.
from . import counterfactual, counts, fold_in, interests, linear, signal, wrappers  # noqa: F401
