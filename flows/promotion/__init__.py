"""What is served, as one record, and the pure function that changes it. Nothing here reads or writes anything."""
