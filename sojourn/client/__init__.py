"""What runs on a vehicle. The mods and aids here load no torch."""
