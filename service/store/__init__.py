"""The database: its tables, its transactions, and the packing of metrics and logs."""
