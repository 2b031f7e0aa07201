"""What the roles run on: a site's configuration and its workspace."""
