"""Turn other tools' configs into a recipe. Each tool's keys are a table of rules."""
