"""Moving a federation to another ledger. `protocol/succession.py` has the statement for it."""
