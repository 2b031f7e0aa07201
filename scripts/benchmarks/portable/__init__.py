"""What Flower and FLARE run. It is copied into their apps, so imports nothing else of fedjury."""
