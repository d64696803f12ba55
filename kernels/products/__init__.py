"""Matrix products, with their epilogues."""
