"""Whole models: the decoder, the families that it stands for, and generation."""
