"""Run the lab's guests on the workers of a Dask cluster."""
