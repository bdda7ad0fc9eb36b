"""What a program is: groups of devices, values and their specs, ops and their forms."""
