"""Per-example gradient clipping. ``engine`` is the way in."""
