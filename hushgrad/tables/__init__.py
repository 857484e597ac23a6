"""Tables: their schema, how it is learnt, and how rows become numbers."""
