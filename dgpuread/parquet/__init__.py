"""The Parquet format: footer, schema, statistics, page index and Bloom filters. No I/O and no GPU."""
