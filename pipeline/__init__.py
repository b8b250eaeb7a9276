"""The work of a study, as plain functions and classes. Internal."""
