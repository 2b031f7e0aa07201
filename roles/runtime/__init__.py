"""What the roles run on: a site's configuration, its workspace and its plug-ins."""
