"""What hides one site's figures from the others."""
