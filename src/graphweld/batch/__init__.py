"""Runs a model over Parquet files with Ray Data. It needs the `batch` extra."""
