"""Whether the data has broken: its newest days against those before, and the whole against recent champions'."""
