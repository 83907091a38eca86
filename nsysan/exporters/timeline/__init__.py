"""The Perfetto timeline exporter."""
