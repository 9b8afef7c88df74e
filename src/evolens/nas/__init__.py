"""The torch side of an architecture search: evaluation, distillation and Dask workers."""
