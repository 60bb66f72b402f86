"""Group statistics on ratings and band power. Nothing here trains a model or draws."""
