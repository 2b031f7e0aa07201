"""Signatures, sealing (authenticated encryption) and Merkle trees."""
