"""What nsysan and ncuan share: the profile, its schema, units, errors and the renderers."""

__version__ = "1.3.0"
