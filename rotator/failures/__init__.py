"""What a failed call means, and whose fault it was. No I/O and no clock."""
