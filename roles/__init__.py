"""What a trainer, a tester and an aggregator do with data and models."""
