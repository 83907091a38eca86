"""Multi-rank jobs: reading the ranks, aligning their clocks, and finding stragglers."""
