"""The observers that write the log and count the metrics."""
