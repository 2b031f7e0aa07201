"""A member's access to the registry. Only this package imports web3."""
