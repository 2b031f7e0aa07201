"""What Flower runs. It is copied into Flower's app, so it imports nothing else of fedjury."""
