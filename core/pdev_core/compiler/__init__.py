"""From a program to what its devices run: passes, lowering to recipes, and plans."""
