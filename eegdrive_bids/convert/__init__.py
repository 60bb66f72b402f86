"""Plan the conversion of a study directory, and write any plan as a BIDS dataset."""
