"""Built-in workloads that read as the classifier does, and predict something else."""
