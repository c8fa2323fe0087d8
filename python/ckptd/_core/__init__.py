"""What every other layer builds on. Nothing here knows how a value is stored."""
