"""Where a study's files are: on this machine, in a bucket, in a Delta table or behind a SQL query."""
