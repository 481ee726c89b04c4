"""Behavior under faults."""
