"""The packed modules."""
