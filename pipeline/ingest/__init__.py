"""Raw files to the tables `events`, `users`, `items` and `rejected`."""
