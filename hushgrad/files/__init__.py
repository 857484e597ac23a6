"""Reading files as people save them. Nothing here learns anything, or imports torch."""
