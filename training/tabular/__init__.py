"""Readers for CSV, ARFF, JSON, Parquet and Excel tables, and inference of their schemas."""
