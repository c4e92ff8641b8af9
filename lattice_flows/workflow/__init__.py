"""Configuration, run folders, scans, devices and signals."""
