"""Compare records side by side: their cells, their verdicts and their machines."""
