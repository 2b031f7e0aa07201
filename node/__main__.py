"""`python -m fedjury.node` is the `fedjury` command."""

from fedjury.node.cli import main

main()
