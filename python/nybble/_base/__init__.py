"""Errors, terminals, the hub, and questions about any module."""
