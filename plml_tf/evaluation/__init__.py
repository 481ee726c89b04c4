"""Episodic evaluation, metrics, calibration and out-of-distribution detection."""
