"""SplitNet (Kim et al., 2017), on models in memory: groups of classes and channels, and the tree that they make."""
