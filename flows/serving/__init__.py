"""`recause serve`: the champion over HTTP."""
