"""The backbones, then one file per method."""
