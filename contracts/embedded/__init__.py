"""The one-authority chain that a founder hosts. Only this package imports py-evm."""
