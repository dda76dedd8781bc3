"""The Table and its operations, each on the GPU and on pyarrow."""
