"""Whole jobs: training and sampling in a folder, scans, merging, and stopping on a signal."""
