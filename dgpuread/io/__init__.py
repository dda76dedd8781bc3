"""Sources, and their bytes on the way to the device. Knows no Parquet."""
