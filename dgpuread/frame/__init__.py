"""The lazy DataFrame: plan, optimizer, lowering to Dask tasks, and cluster set-up."""
