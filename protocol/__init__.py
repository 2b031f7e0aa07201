"""The rules of a federation. Nothing here touches a socket, a disk, a clock or torch."""
