"""The model that a site uses: deploying it, rolling it back, watching it, retraining it."""
