"""The model that a site uses: deploying it, rolling it back, retraining it."""
