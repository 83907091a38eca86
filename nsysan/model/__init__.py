"""Facts derived from a profile, which all analyses share."""
