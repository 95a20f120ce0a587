"""What the tuning file and the cache of compiled code share."""
