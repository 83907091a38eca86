"""The GPUs: their operations, missing records and peak rates."""
