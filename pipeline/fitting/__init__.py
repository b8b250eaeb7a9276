"""Turns each method that a study asks for into a trained model.

Start at `fits.py`, which fits one method under one seed. In the order of a run:

    plan.py      which methods can run, each as a `MethodSpec` (`spec.py`)
    tuning.py    the search for their settings, by the measure in `criterion.py`
    trials.py    the results of that search
    fits.py      the fit itself
    penalty.py   the popularity penalty, which completes a `TrainedModel` (`trained.py`)

`fallback.py` and `baskets.py` choose the settings of the two counted lists that are served beside the winner.
"""
