"""Links between members, and the requests that travel on them."""
