"""Tools that come with Outlast."""
