"""From a start to a verified maximum of an accurate likelihood."""
