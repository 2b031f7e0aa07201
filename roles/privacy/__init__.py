"""Private training and testing. Every result passes through `gate`."""
