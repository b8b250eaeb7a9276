"""Fitting, tuning, the blend and the choice of champion."""
