"""Format detection: reads any supported source as a feature table or as batches."""
