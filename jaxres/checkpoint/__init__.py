"""Model folders and run folders. The only code that imports Orbax."""
