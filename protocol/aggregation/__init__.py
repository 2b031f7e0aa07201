"""From updates to the next global model, with the same bits on every machine."""
