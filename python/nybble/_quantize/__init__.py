"""Choosing, calibrating and rounding the layers of a model."""
