"""Learners that run code written for other frameworks."""
