"""Which methods run, their fits, and tuning."""
