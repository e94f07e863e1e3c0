"""Synthetic data generators and downloads of public data sets."""
