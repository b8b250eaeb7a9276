"""What each built-in method is: its settings, needs, controls and search space, by family.

Nothing here imports torch, so a study can be checked without it. Each method's mathematics is in the package above.
"""
