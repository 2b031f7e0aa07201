"""The asyncio shell round the pure round: it does what the round wants, job after job."""
