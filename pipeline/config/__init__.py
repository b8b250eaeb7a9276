"""The study file, settings, errors and the data's profile."""
