"""Load a BIDS dataset as filtered windows, band power and braindecode datasets."""
