"""The files with which S2-Pro's runtime describes its own calibration."""
