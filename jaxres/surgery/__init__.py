"""Changes to trees and models in memory. Each returns a new value."""
