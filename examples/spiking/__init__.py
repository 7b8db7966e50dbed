"""A spiking net whose loop over time is rolled."""
