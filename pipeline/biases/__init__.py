"""How biased the log is: a figure for each bias, or what data it would take to tell."""
