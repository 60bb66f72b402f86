"""What converting and loading both know about BIDS: layout, tables, metadata, validation."""
