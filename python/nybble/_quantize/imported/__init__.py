"""Scales, codes and rotations that other tools have trained."""
