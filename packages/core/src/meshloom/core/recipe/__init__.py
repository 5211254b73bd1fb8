"""The recipe's keys, how a recipe is read, and the registry of the plugins that it names."""
